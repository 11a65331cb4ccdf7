"""What the user knows better than a method: reviewed images, and the catch-all class."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from weakshot.data_pipes.samples import with_column
from weakshot.data_pipes.storage.files import fingerprint
from weakshot.distributed.tasks.relevance import UNJUDGED
from weakshot.jobs.pipeline.context import Job
from weakshot.jobs.stages.scores import Scores


def spare_catch_all(scores: Scores, other: str) -> Scores:
    """Its images need not look alike, so likeness says nothing about them."""
    table, own = scores.table, scores.labels([other]) == 0
    for name, value in (("score", UNJUDGED), ("weight", 1)):
        table = with_column(table, name, np.where(own, np.float32(value), scores.column(name)))
    return replace(scores, table=table, fingerprint=fingerprint(scores.fingerprint, other))


def apply_review(scores: Scores, job: Job) -> Scores:
    rows = scores.rows_at(list(job.verified))
    given = scores.column("label")
    true = np.array(list(job.verified.values()), object)
    right, known = true == given[rows], np.array([name is not None for name in true])
    changes = {"score": right, "weight": known, "suggested_label": true}
    table = scores.table.append_column("suggested_label", pa.nulls(len(scores), pa.large_string()))
    for name, values in changes.items():
        column = table[name].to_numpy().copy()
        column[rows] = values
        table = with_column(table, name, pa.array(column, table[name].type))
    marks = sorted(job.verified.items())
    return replace(scores, table=table, fingerprint=fingerprint(scores.fingerprint, marks))
