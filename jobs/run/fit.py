"""`fit`: score the web images, then train a classifier on them.

A run, its baselines, the accuracy estimate, a Tune trial and a recipe's run all call it.
`weakshot.score` calls its first half.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from weakshot.data_pipes.samples import with_column
from weakshot.data_pipes.storage.files import fingerprint
from weakshot.data_pipes.storage.weights import load_spec
from weakshot.distributed.tasks.relevance import UNJUDGED
from weakshot.jobs.config import Config
from weakshot.jobs.inputs.class_names import spellings
from weakshot.jobs.methods import Method, Scoring, method_named
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.pipeline.schedules import fit_to_data, for_finetuning
from weakshot.jobs.stages.classifier import TrainedClassifier, train_classifier
from weakshot.jobs.stages.scores import Scores


class Fit(NamedTuple):
    """What `fit` returns."""

    config: Config
    """With every automatic setting filled in."""
    scoring: Scoring
    classifier: TrainedClassifier


def fit(context: RunContext, splits: Splits, config: Config) -> Fit:
    """Score the web images and train the classifier, reusing whatever the store holds.

    `splits` must have been through `remove_copies`. `config` need not be complete.
    """
    config = complete_config(splits, config)
    scoring = score_images(context, splits, config, method_named(config.method))
    return Fit(config, scoring, train_classifier(context, splits, config, scoring.guidance))


def fit_classifier(context: RunContext, splits: Splits, config: Config) -> TrainedClassifier:
    """Return the classifier that `fit` would, without making scores that guide nothing."""
    if method_named(config.method).denoises or splits.verified:
        return fit(context, splits, config).classifier
    return train_classifier(context, splits, complete_config(splits, config))


def complete_config(splits: Splits, config: Config) -> Config:
    """Check that the method can use the data, and fill in the settings that follow from both."""
    method = method_named(config.method)
    method.check(splits.class_counts())
    if config.other is not None:  # Spelt as the web set does. A fold may lack the class.
        config = replace(
            config, other=min(spellings(config.other, splits["web"].classes), default=None)
        )
    if config.finetune and splits.backbone is not None:
        config = for_finetuning(config, splits, load_spec(splits.backbone.path))
        if config.augment.flip is None:
            config = replace(config, augment=replace(config.augment, flip=method.mirrors))
    return fit_to_data(config, splits, method.classifier)


def score_images(context: RunContext, splits: Splits, config: Config, method: Method) -> Scoring:
    """Run the method, then apply the catch-all class and the user's verdicts to its scores.

    `config` must come from `complete_config`.
    """
    scoring = method.score(context, splits, config)
    scores = scoring.scores
    if config.other is not None and method.by_likeness:
        scores = _spare_catch_all(scores, config.other)
    if splits.verified and not method.relabels:
        scores = _apply_review(scores, splits.verified)
    if scores is scoring.scores:
        return scoring
    return replace(scoring, scores=scores, guidance=replace(scoring.guidance, weights=scores))


def _spare_catch_all(scores: Scores, other: str) -> Scores:
    """Give the catch-all class a neutral score and weight 1, as its images need not look alike."""
    table, is_other = scores.table, scores.labels([other]) == 0
    for name, value in (("score", UNJUDGED), ("weight", 1)):
        table = with_column(table, name, np.where(is_other, np.float32(value), scores.column(name)))
    return replace(scores, table=table, fingerprint=fingerprint(scores.fingerprint, other))


def _apply_review(scores: Scores, verified: Mapping[int, str | None]) -> Scores:
    """Score reviewed images 1 or 0, and train each under its true class, if it has one."""
    rows = scores.rows_at(list(verified))
    given = scores.column("label")
    true = np.array(list(verified.values()), object)
    right, known = true == given[rows], np.array([name is not None for name in true])
    changes = {"score": right, "weight": known, "suggested_label": true}
    table = scores.table.append_column("suggested_label", pa.nulls(len(scores), pa.large_string()))
    for name, values in changes.items():
        column = table[name].to_numpy().copy()
        column[rows] = values
        table = with_column(table, name, pa.array(column, table[name].type))
    marks = sorted(verified.items())
    return replace(scores, table=table, fingerprint=fingerprint(scores.fingerprint, marks))
