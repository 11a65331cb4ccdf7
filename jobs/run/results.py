"""A finished run's tables, model, config and figures by class."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.files import write_json, write_text
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.store import Artifact
from weakshot.data_pipes.storage.weights import WEIGHTS, load_spec, load_tensors, save_network
from weakshot.jobs.config import Config, to_yaml
from weakshot.jobs.output.run_files import RUN_VERSION, VERDICTS
from weakshot.jobs.output.tables import write_csv
from weakshot.jobs.output.versions import library_versions
from weakshot.jobs.pipeline import SkippedFile, Splits
from weakshot.jobs.stages.classifier import TrainedClassifier
from weakshot.jobs.stages.scores import write_scores


def write_results(
    splits: Splits,
    config: Config,
    folder: Location,
    out: Location,
    scores: pa.Table,
    classifier: TrainedClassifier,
    calibration: Artifact,
    metrics: dict[str, Any],
) -> None:
    """Write scores.parquet, skipped.csv, the model, config.yaml and metrics.json.

    Args:
        splits: Gives the skipped files.
        config: The complete config, as config.yaml will record it.
        folder: The pending folder from `new_results`. It must hold any new verdicts.csv by now.
        out: The run directory, to which those files will be moved.
        scores: A row for each web image, copies included.
        classifier: Its backbone, PCA and head are saved as one model.
        calibration: It is saved in that model too.
        metrics: The content of metrics.json.
    """
    order = [("label", "ascending"), ("score", "descending"), ("id", "ascending")]
    write_scores(scores.sort_by(order), folder / "scores.parquet")
    write_csv(folder / "skipped.csv", SkippedFile._fields, splits.skipped)
    _write_model(folder / "model", config, classifier, calibration)
    is_reviewed = any((location / VERDICTS).is_file() for location in (folder, out))
    config = replace(config, reviewed=str(out / VERDICTS) if is_reviewed else None)
    write_text(folder / "config.yaml", to_yaml(config, library_versions(), out))
    write_json(folder / "metrics.json", RUN_VERSION, metrics)


def _write_model(
    folder: Location, config: Config, classifier: TrainedClassifier, calibration: Artifact
) -> None:
    state, spec = load_tensors(classifier.head.path / WEIGHTS), None
    state |= load_tensors(calibration.path / WEIGHTS)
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


def issue_counts(scores: Samples) -> dict[str, dict[str, int]]:
    """Return the entry `issues` of metrics.json, or nothing if the method names no issues."""
    if "issue" not in scores.table.column_names:
        return {}
    counted = scores.table["issue"].value_counts().to_pylist()
    return {"issues": dict(sorted((row["values"], row["counts"]) for row in counted))}


def class_figures(scores: Samples, *others: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the entry `per_class` of metrics.json, from the scores of all web images.

    Each of `others` maps class names to further figures, which are merged in.
    """
    labels, count = scores.labels(scores.classes), len(scores.classes)
    images = np.bincount(labels)
    columns = {"images": images, "mean_score": np.bincount(labels, scores.column("score")) / images}
    if "issue" in scores.table.column_names:
        for name, issue in (("mislabeled", "mislabeled"), ("outliers", "outlier")):
            columns[name] = np.bincount(labels[scores.equals("issue", issue)], minlength=count)
        columns["noise"] = 100 * (1 - columns["mean_score"])
    figures = {
        name: {key: values[at].item() for key, values in columns.items()}
        for at, name in enumerate(scores.classes)
    }
    for more in others:
        for name, figures_of_class in more.items():
            figures.setdefault(name, {"images": 0}).update(figures_of_class)
    return dict(sorted(figures.items()))
