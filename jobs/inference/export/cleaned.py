"""The cleaned set: the web images that a run trusts, under the labels that it trained on."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.files import read_table
from weakshot.data_pipes.storage.locations import Location
from weakshot.jobs.config.loading import load_config
from weakshot.jobs.config.schema import Config
from weakshot.jobs.stages.scores import train_labels

COLUMNS = ("label", "weight", "given_label", "source", "input")


@dataclass(frozen=True)
class Cleaned:
    table: pa.Table
    """The COLUMNS."""
    ids: pa.ChunkedArray
    """Of those rows."""
    total: int
    config: Config

    def __len__(self) -> int:
        return self.table.num_rows

    def summary(self) -> str:
        moved = pc.sum(pc.not_equal(self.table["label"], self.table["given_label"])).as_py()
        return f"{len(self):,} of {self.total:,} web images, {moved:,} of them relabelled"


def open_cleaned(run: Location, min_score: float, web: list[str] | None) -> Cleaned:
    """A relabelled image's weight is the probability of its new label, and stands for its score.

    `web` says where the run's web sources are now, if they have moved.
    """
    if not (run / "scores.parquet").is_file() or not (run / "config.yaml").is_file():
        raise UsageError(f"{run} is not a finished run. Give the --out folder of one.")
    scores = read_table(run / "scores.parquet")
    given, labels = scores["label"], train_labels(scores)
    trust = pc.if_else(pc.equal(labels, given), scores["score"], scores["weight"])
    kept = pc.and_(pc.greater(scores["weight"], 0), pc.greater_equal(trust, min_score))
    columns = [labels, scores["weight"], given, scores["source"], scores["input"]]
    table = pa.table(columns, COLUMNS).filter(kept)
    if not table.num_rows:
        raise UsageError(f"No image of {run} has weight and scores {min_score}. Lower --min-score.")
    config = load_config(run / "config.yaml", {"out": run, "web": web or None})
    return Cleaned(table, scores["id"].filter(kept), scores.num_rows, config)
