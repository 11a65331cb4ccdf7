"""The score stage, which gives each web image a score and a weight, and the kNN search."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from weakshot.core.errors import UsageError
from weakshot.core.progress import Listener
from weakshot.data_pipes.loader.features import FeatureStore, UnitRows
from weakshot.data_pipes.samples import IDENTITY, Samples
from weakshot.data_pipes.storage.files import read_table, write_table
from weakshot.data_pipes.storage.locations import Location
from weakshot.distributed.tasks.graphs import EXACT_ROWS, NeighbourFiles, find_neighbours
from weakshot.jobs.config import Config
from weakshot.jobs.pipeline import RunContext

SCORES_VERSION = 1


@dataclass(frozen=True)
class Scores(Samples):
    """The columns of scores.parquet."""

    fingerprint: str
    per_class: dict[str, dict[str, Any]]
    findings: Mapping[str, Any] = field(default_factory=dict)

    def weights_of(self, samples: Samples) -> np.ndarray:
        """Return the loss weights [N] of these web samples, in their order."""
        return self.column("weight")[self.rows_of(samples)]

    def labels_of(self, samples: Samples, classes: list[str]) -> np.ndarray:
        """Return the labels [N] that these web samples train under, as indices into `classes`."""
        labels = Samples(pa.table({"label": train_labels(self.table)}))
        return labels.labels(classes)[self.rows_of(samples)]


def train_labels(scores: pa.Table) -> pa.ChunkedArray:
    """Return the label that goes with each `weight`: the suggested one, or else the given one."""
    if "suggested_label" not in scores.column_names:
        return scores["label"]
    return pc.coalesce(scores["suggested_label"], scores["label"])


class Scored(NamedTuple):
    """What a method computes, in the order of the web features."""

    score: np.ndarray
    """[N]: higher for an image whose given label is more likely right."""
    weight: np.ndarray
    """[N]: each image's weight in the classifier's loss."""
    more: Mapping[str, pa.Array] = {}
    """Further columns of scores.parquet."""
    per_class: Mapping[str, Any] = {}
    """Further figures for metrics.json, by class."""
    findings: Mapping[str, Any] = {}
    """Any other JSON values that the method needs again when the scores are reused."""


def score_stage(
    context: RunContext,
    config: Config,
    web: FeatureStore,
    depends: object,
    compute: Callable[[Listener], Scored],
) -> Scores:
    """Run a method's scoring as a stage, and return the stored scores.

    Args:
        context: Runs the stage.
        config: Names the method if it diverges.
        web: The web features, whose rows the scores follow.
        depends: Everything else that the scores depend on, the method's name included.
        compute: Takes a listener for its progress. It is called only if the store lacks the scores.
    """

    def build(folder: Location, listener: Listener) -> dict[str, Any]:
        table, scored = web.table.select(IDENTITY), compute(listener)
        if lost := np.count_nonzero(~np.isfinite(scored.score + scored.weight)):
            raise UsageError(
                f"{config.method} diverged: {lost:,} of {len(web):,} images got no finite "
                "score. Lower any rate that you raised, or choose another --method."
            )
        columns = {
            name: pa.array(getattr(scored, name), pa.float32()) for name in ("score", "weight")
        }
        for name, values in (columns | dict(scored.more)).items():
            table = table.append_column(name, values)
        write_scores(table, folder / "scores.parquet")
        return {"per_class": scored.per_class, "findings": scored.findings}

    stage = context.stage("score", "scores", 2, (depends, web.fingerprint), build, len(web))
    table = read_table(stage.path / "scores.parquet")
    return Scores(
        table, stage.fingerprint, stage.facts["per_class"], stage.facts.get("findings", {})
    )


def write_scores(table: pa.Table, path: Location) -> None:
    """Write a table of scores as Parquet, with the format's version."""
    write_table(path, table.replace_schema_metadata({"format_version": str(SCORES_VERSION)}))


def unit_rows(config: Config, store: FeatureStore, web: FeatureStore) -> UnitRows:
    """Return a reader of `store` that centres each row on the web mean, and normalises it.

    The centre leaves the clean images out, so that every trial shares the neighbours.
    """
    return UnitRows(store.file, web.mean * config.features.centre)


def neighbours_of(context: RunContext, config: Config, web: FeatureStore) -> NeighbourFiles:
    """Find each web image's `relevance.neighbours` nearest neighbours within its class."""
    k, exact = config.relevance.neighbours, config.relevance.exact

    def build(folder: Location, listener: Listener) -> None:
        features, files = unit_rows(config, web, web), NeighbourFiles(folder)
        find_neighbours(
            context.workers, features, web.class_rows(), k, files, listener, exact=exact
        )

    depends: tuple[object, ...] = (web.fingerprint, config.features.centre, k)
    if not exact and max(web.counts) > EXACT_ROWS:
        depends += ("approximate",)
    stage = context.stage("find neighbours", "neighbours", 1, depends, build, len(web))
    return NeighbourFiles(stage.path)
