"""The run directory: what may be written there, and the writing of it."""

import shutil
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from weakshot.core.errors import UsageError
from weakshot.data_pipes.files import write_json, write_text
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.remote import Remote
from weakshot.data_pipes.weights import (
    DESCRIPTION,
    WEIGHTS,
    load_spec,
    load_tensors,
    save_network,
)
from weakshot.jobs.config import Config, to_yaml
from weakshot.jobs.finished import OUTPUTS, RUN_VERSION
from weakshot.jobs.job import SkippedFile
from weakshot.jobs.stages.classifier import TrainedClassifier
from weakshot.jobs.stages.scores import write_scores
from weakshot.jobs.tables import write_csv
from weakshot.jobs.versions import library_versions

MARKER = ".weakshot-run"


def check_run_folder(out: Location) -> None:
    taken = [name for name in OUTPUTS if (out / name).exists()]
    if taken and not (out / MARKER).exists():
        raise UsageError(
            f"--out {out} is not a weakshot run, and a run would overwrite its {taken[0]}. "
            "Choose another folder."
        )


def claim(out: Location) -> None:
    write_json(out / MARKER, RUN_VERSION, {})


def write_skipped(out: Location, skipped: Sequence[SkippedFile]) -> None:
    write_csv(out / "skipped.csv", SkippedFile._fields, skipped)


def write_results(
    out: Location,
    config: Config,
    scores: pa.Table,
    classifier: TrainedClassifier,
    metrics: dict[str, Any],
) -> None:
    order = [("label", "ascending"), ("score", "descending"), ("id", "ascending")]
    write_scores(scores.sort_by(order), out / "scores.parquet")
    _write_model(out / "model", config, classifier)
    write_text(out / "config.yaml", to_yaml(config, library_versions()))
    write_json(out / "metrics.json", RUN_VERSION, metrics)


def _write_model(folder: Location, config: Config, classifier: TrainedClassifier) -> None:
    """Swap in the whole folder, so that weights never stand beside another run's class names."""
    state, spec = load_tensors(classifier.head.path / WEIGHTS), None
    if classifier.backbone is not None:
        state |= load_tensors(classifier.backbone.path / WEIGHTS)
        spec = load_spec(classifier.backbone.path)
    if classifier.pca is not None:
        projection = load_tensors(classifier.pca.path / WEIGHTS)
        state |= {f"head.projection.{name}": value for name, value in projection.items()}
    about = {
        "classes": classifier.classes,
        "pack": vars(config.pack),
        "precision": config.engine.precision,
    }
    if isinstance(folder, Remote):  # No renaming there, but a model without this file is no model.
        (folder / DESCRIPTION).unlink(missing_ok=True)
        save_network(folder, state, spec, **about)
        return
    new, old = folder.with_name(".model-new"), folder.with_name(".model-old")
    save_network(new, state, spec, **about)
    if folder.exists():
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    new.rename(folder)
    if old.exists():
        for kept in old.iterdir():  # Files that the user put there.
            if not (folder / kept.name).exists():
                kept.rename(folder / kept.name)
        shutil.rmtree(old)
