"""The calibration stage: the classifier's temperature, and its answer "none of these".

It reads a bounded sample of the training sets, and never a test or validation set.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from weakshot.core.models.classifier import ClassifierHead
from weakshot.core.progress import Event, Listener
from weakshot.core.rng import generator
from weakshot.core.scoring.calibration import (
    MAX_OUTLIERS,
    MAX_ROWS,
    MIN_PER_CLASS,
    Refit,
    Sample,
    fit_calibration,
)
from weakshot.data_pipes.loader.features import FeatureStore
from weakshot.data_pipes.loader.samplers import Epochs, steps_for
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.store import Artifact
from weakshot.data_pipes.storage.weights import WEIGHTS, load_head, save_tensors
from weakshot.jobs.config import Config
from weakshot.jobs.pipeline import RunContext, Splits, training_roles
from weakshot.jobs.stages.classifier import Guidance, TrainedClassifier
from weakshot.jobs.stages.embed import embed
from weakshot.jobs.stages.subsets import keep_rows

VERSION = 3
"""Raise it whenever a change to the code changes the calibration."""
MIN_EXEMPLAR_WEIGHT = 0.5
"""As a share of the mean weight in its class. An image that the method doubts is no exemplar."""


class _Rows(NamedTuple):
    """What is known of each row of the training sets. The fields are those of `Sample`."""

    labels: np.ndarray
    given: np.ndarray
    weights: np.ndarray
    groups: np.ndarray
    verified: np.ndarray
    outliers: np.ndarray


def calibrate(
    context: RunContext,
    splits: Splits,
    config: Config,
    classifier: TrainedClassifier,
    guidance: Guidance,
) -> Artifact:
    """Fit the calibration of a classifier that was trained under `guidance`.

    Returns:
        Its tensors, named as in a saved model. The fact `metrics` holds the `temperature`, and the
        numbers of `images` and `outliers` that the fit read.
    """
    splits, classes = splits.only(training_roles(config, splits)), classifier.classes
    roles, scores = sorted(splits), guidance.weights
    other = classes.index(config.other) if config.other in classes else None
    parts = [_describe(splits, role, classes, guidance, other) for role in roles]
    rows = _Rows(*map(np.concatenate, zip(*parts, strict=True)))
    chosen, columns = _choose(rows, len(classes), config.seed)
    masks = np.split(chosen, np.cumsum([len(part.labels) for part in parts])[:-1])
    sources = [
        (
            _features(context, splits, config, role, classifier, mask),
            splits[role].column("id")[mask],
        )
        for role, mask in zip(roles, masks, strict=True)
        if mask.any()
    ]

    def build(folder: Location, listener: Listener) -> dict[str, Any]:
        halves = np.concatenate([store.file[store.rows_at(ids)] for store, ids in sources])
        tensors = {name: torch.from_numpy(column[chosen]) for name, column in columns.items()}
        sample = Sample(torch.from_numpy(halves).float(), **tensors)
        calibration = fit_calibration(
            ClassifierHead.restore(load_head(classifier.head.path)),
            sample,
            None if config.finetune else _refit(config, len(chosen), guidance),
            noisy=scores is None or "issue" not in scores.table.column_names,
            other=other,
            seed=config.seed,
        )
        save_tensors(folder / WEIGHTS, calibration.state_dict(prefix="calibration."))
        listener(Event(len(halves)))
        counts = {"images": sample.fitted, "outliers": sample.outliers}
        metrics = {name: int(mask.sum()) for name, mask in counts.items()}
        return {"metrics": {"temperature": float(calibration.temperature), **metrics}}

    # The head's fingerprint covers the training sets, the scores, the seed and the training.
    depends = (classifier.head.fingerprint, other)
    return context.stage("calibrate", "calibration", VERSION, depends, build, int(chosen.sum()))


def _describe(
    splits: Splits, role: str, classes: list[str], guidance: Guidance, other: int | None
) -> _Rows:
    samples, scores = splits[role], guidance.weights
    labels = given = samples.labels(classes)
    weights, outliers = np.ones(len(samples), np.float32), np.zeros(len(samples), bool)
    if role == "web" and scores is not None:
        labels, weights = scores.labels_of(samples, classes), scores.weights_of(samples)
        if "issue" in scores.table.column_names:
            outliers = scores.equals("issue", "outlier")[scores.rows_of(samples)]
    outliers |= (labels == other) & (weights > 0)
    # A withheld image may be a copy of a test image, so it is not even an outlier.
    usable = ~guidance.barred(splits, role, samples)
    verified, groups = np.full(len(samples), role == "clean"), splits.groups_of(role, samples)
    return _Rows(labels, given, weights * usable, groups, verified, outliers & usable)


def _choose(rows: _Rows, classes: int, seed: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Draw the sample, evenly over the classes and with each class's clean images first.

    Returns its mask [N], and all the columns [N] of a `Sample` but the features.
    """
    # Only usable rows are shuffled, so that a withheld one cannot even shift the draw.
    usable = np.flatnonzero((rows.weights > 0) | rows.outliers)
    shuffled, turns = generator(seed, "calibration").permutation(usable), np.zeros_like(rows.labels)
    turns[shuffled] = np.arange(len(shuffled))
    is_member = (rows.weights > 0) & ~rows.outliers
    members = shuffled[is_member[shuffled]]
    members = members[np.lexsort((~rows.verified[members], rows.labels[members]))]
    ranks = np.arange(len(members)) - np.searchsorted(rows.labels[members], rows.labels[members])
    members = members[np.lexsort((turns[members], ranks))]
    outliers = shuffled[rows.outliers[shuffled]]
    chosen, fitted = np.zeros((2, len(turns)), bool)
    fitted[members[:MAX_ROWS]] = fitted[outliers[:MAX_OUTLIERS]] = True
    chosen[members[: max(MAX_ROWS, MIN_PER_CLASS * classes)]] = chosen[fitted] = True

    def class_means(values: np.ndarray, among: np.ndarray) -> np.ndarray:
        totals = np.bincount(rows.labels[among], values[among], classes)
        means = totals / np.bincount(rows.labels[among], minlength=classes).clip(1)
        return means[rows.labels].astype(np.float32)

    # Outliers keep the little weight that they trained with, since a class's hardest images are
    # among them. They are sampled at another rate than the rest, which must not change their say.
    rates = [fitted[kind].mean() if len(kind) else 1 for kind in (members, outliers)]
    weights = np.where(rows.outliers, rates[0] / rates[1], 1) * rows.weights
    usual = class_means(rows.weights, is_member & ~rows.verified)
    return chosen, rows._asdict() | {
        "weights": weights.astype(np.float32),
        "exemplars": rows.outliers | (rows.weights >= MIN_EXEMPLAR_WEIGHT * usual),
        "fitted": fitted,
        "shares": class_means(fitted, rows.weights > 0),
    }


def _features(
    context: RunContext,
    splits: Splits,
    config: Config,
    role: str,
    classifier: TrainedClassifier,
    chosen: np.ndarray,
) -> FeatureStore:
    """Return the classifier's features of a set, or at least of the rows of the mask `chosen`."""
    # A small set is embedded whole, since a method may have stored just that already.
    if config.finetune and len(chosen) > MAX_ROWS:
        splits = keep_rows(context, splits, role, chosen)
    return embed(context, splits, config, role, classifier.backbone, "calibration")


def _refit(config: Config, images: int, guidance: Guidance) -> Refit:
    train = config.train
    assert config.epochs is not None
    assert train.batch_size is not None
    steps = steps_for(config.epochs, Epochs(images, train.batch_size, config.seed))
    balanced = guidance.by_class or config.generalized
    return Refit(0 if train.classifier == "prototype" else steps, train.lr, balanced)
