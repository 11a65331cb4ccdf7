"""The score stage: one score and one training weight for every web image."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from weakshot.data_pipes.features import FeatureStore
from weakshot.data_pipes.files import read_table, write_table
from weakshot.data_pipes.samples import IDENTITY, Samples
from weakshot.data_pipes.storage.locations import Location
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

    def build(folder: Location, listener: Listener) -> None:
        table = web.table.select(IDENTITY)
        for name, values in zip(("score", "weight"), compute(listener), strict=True):
            table = table.append_column(name, pa.array(values, pa.float32()))
        write_scores(table, folder / "scores.parquet")

    stage = job.stage("score", "scores", 1, (depends, web.fingerprint), build, len(web))
    return Scores(read_table(stage.path / "scores.parquet"), stage.fingerprint)


def write_scores(table: pa.Table, path: Location) -> None:
    write_table(path, table.replace_schema_metadata({"format_version": str(SCORES_VERSION)}))
