"""Writing a finished run's tables, model and config."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from weakshot.data_pipes.files import write_json, write_text
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.weights import WEIGHTS, load_spec, load_tensors, save_network
from weakshot.jobs.config import Config, to_yaml
from weakshot.jobs.job import Job, SkippedFile
from weakshot.jobs.run_files import RUN_VERSION, VERDICTS
from weakshot.jobs.stages.classifier import TrainedClassifier
from weakshot.jobs.stages.scores import write_scores
from weakshot.jobs.tables import write_csv
from weakshot.jobs.versions import library_versions


def write_results(
    folder: Location,
    out: Location,
    job: Job,
    scores: pa.Table,
    classifier: TrainedClassifier,
    metrics: dict[str, Any],
) -> None:
    """Write to `folder` what will be moved to `out`."""
    order = [("label", "ascending"), ("score", "descending"), ("id", "ascending")]
    write_scores(scores.sort_by(order), folder / "scores.parquet")
    write_csv(folder / "skipped.csv", SkippedFile._fields, job.skipped)
    _write_model(folder / "model", job.config, classifier)
    is_reviewed = any((place / VERDICTS).is_file() for place in (folder, out))
    config = replace(job.config, reviewed=str(out / VERDICTS) if is_reviewed else None)
    write_text(folder / "config.yaml", to_yaml(config, library_versions(), out))
    write_json(folder / "metrics.json", RUN_VERSION, metrics)


def _write_model(folder: Location, config: Config, classifier: TrainedClassifier) -> None:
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
    save_network(folder, state, spec, **about)
