"""The score stage: one score and one training weight for every web image."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from weakshot.data_pipes.features import FeatureStore
from weakshot.data_pipes.files import replacing
from weakshot.data_pipes.samples import IDENTITY, Samples
from weakshot.distributed.place import Listener
from weakshot.jobs.job import Job

SCORES_VERSION = 1


@dataclass(frozen=True)
class Scores(Samples):
    """The columns of scores.parquet."""

    fingerprint: str

    def weights_of(self, samples: Samples) -> np.ndarray:
        return self.column("weight")[self.rows_of(samples)]


def score_stage(
    job: Job,
    web: FeatureStore,
    depends: object,
    compute: Callable[[Listener], tuple[np.ndarray, np.ndarray]],
) -> Scores:
    """`compute` gives the scores and the weights, in the order of `web`."""

    def build(folder: Path, listener: Listener) -> None:
        table = web.table.select(IDENTITY)
        for name, values in zip(("score", "weight"), compute(listener), strict=True):
            table = table.append_column(name, pa.array(values, pa.float32()))
        write_scores(table, folder / "scores.parquet")

    stage = job.stage("score", "scores", 1, (depends, web.fingerprint), build, len(web))
    return Scores(pq.ParquetFile(stage.path / "scores.parquet").read(), stage.fingerprint)


def with_inputs(scores: Scores, origins: Samples) -> Scores:
    """Add the SRC that holds each image, since two sources may have the same paths."""
    inputs = origins.table["input"].take(origins.rows_of(scores)).cast(pa.large_string())
    return Scores(scores.table.append_column("input", inputs), scores.fingerprint)


def write_scores(table: pa.Table, path: Path) -> None:
    with replacing(path) as scratch:
        pq.write_table(
            table.replace_schema_metadata({"format_version": str(SCORES_VERSION)}), scratch
        )
