"""`auto`: every kind of evidence that the run has, weighed by the data itself."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from weakshot.core.progress import Event, Listener, ignore
from weakshot.core.scoring.auto.components import Candidates
from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.decisions import OK, decide
from weakshot.core.scoring.auto.diagnoses import (
    confusion,
    doubtful_shots,
    junk_classes,
    twin_classes,
)
from weakshot.core.scoring.auto.model import PASSES, fit_auto
from weakshot.core.scoring.auto.noise import Posterior
from weakshot.core.scoring.auto.rows import Labelling
from weakshot.data_pipes.loader.features import FeatureStore
from weakshot.jobs.config import Config
from weakshot.jobs.methods import Method, Scoring, auto_results
from weakshot.jobs.methods.auto_inputs import Inputs
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.stages.classifier import Guidance
from weakshot.jobs.stages.cross_fit import cross_fitted
from weakshot.jobs.stages.embed import embed
from weakshot.jobs.stages.scores import Scored, Scores, neighbours_of, score_stage

VERSION = 12
"""Raise it whenever a change to the model changes the scores."""


def score(
    context: RunContext, splits: Splits, config: Config, without: Collection[str] = ()
) -> Scoring:
    """Fit the noise model, and give each web image a score, a weight and an issue.

    A run that fine-tunes is scored again on tuned features if the frozen ones confuse its classes.
    `without` names kinds of evidence to leave out, for measuring what they add.
    """
    roles: list[str] = [role for role in ("web", "clean", "base") if role in splits]
    stores = {role: embed(context, splits, config, role) for role in roles}
    scores = _score_features(context, splits, config, stores, without)
    confused = {"frozen": scores.findings["confusion"]}
    is_weak, wanted = confused["frozen"] > CONSTANTS.weak_features, config.auto.rescore
    if config.finetune and splits.backbone and (is_weak if wanted is None else wanted):
        stores = cross_fitted(context, splits, config, stores, _guidance(splits, scores))
        again = _score_features(replace(context, suffix=" again"), splits, config, stores, without)
        confused["tuned"] = again.findings["confusion"]
        scores = again if confused["tuned"] < confused["frozen"] else scores
    metrics = auto_results.report(context, splits, scores)
    metrics["feature_confusion"] = {kind: 100 * share for kind, share in confused.items()}
    return Scoring(scores, _guidance(splits, scores), metrics)


def _score_features(
    context: RunContext,
    splits: Splits,
    config: Config,
    stores: dict[str, FeatureStore],
    without: Collection[str],
) -> Scores:
    neighbours = neighbours_of(context, config, stores["web"])
    inputs = Inputs(context.workers, splits, config, stores, neighbours, without)
    depends = (
        ("auto", VERSION, config.seed, config.features, config.other, config.relevance.neighbours),
        [store.fingerprint for store in stores.values()],
        [words and words.fingerprint for words in (splits.views, splits.captions)],
        (splits.withheld.tolist(), sorted(splits.verified.items())),
        *sorted(without),
    )
    return score_stage(context, config, stores["web"], depends, partial(_judge, inputs))


def _judge(inputs: Inputs, listener: Listener) -> Scored:
    """Fit the model, once more if some shots are doubtful, and decide."""
    data, classes = inputs.labelling(), inputs.classes
    shares: dict[str, float] = {}
    listener = _by_the_pass(listener, data.web, len(data.labels))
    candidates, posterior = _fit(inputs, data, shares, listener)
    if (doubtful := doubtful_shots(candidates, data)).any():
        data = inputs.labelling(doubtful[data.web :].numpy())
        candidates, posterior = _fit(inputs, data, shares, ignore)
    junk = junk_classes(candidates, data, inputs.cohesions(), inputs.misnamed())
    decisions = decide(candidates.classes, posterior, data, junk, inputs.leaders)
    findings = {
        "junk": [classes[number] for number in junk.nonzero()[:, 0]],
        "twins": [(classes[a], classes[b]) for a, b in twin_classes(candidates, data)],
        "shots": auto_results.doubts(inputs.stores.get("clean"), candidates, doubtful, classes),
        "shares": shares,
        "confusion": confusion(candidates, data, decisions.issue == OK),
    }
    return auto_results.scored(decisions, posterior, data, classes)._replace(findings=findings)


def _fit(
    inputs: Inputs, data: Labelling, shares: dict[str, float], listener: Listener
) -> tuple[Candidates, Posterior]:
    data, width = data.counting_once(inputs.leaders), len(inputs.stores["web"].mean)
    evidence = inputs.evidence(data, shares)
    return fit_auto(inputs.rows(listener), width, data, evidence, inputs.config.seed)


def _guidance(splits: Splits, scores: Scores) -> Guidance:
    """Train by the scores, without the doubtful shots and their copies among the clean images."""
    doubtful = [shot["id"] for shot in scores.findings["shots"]]
    if doubtful:
        clean = splits["clean"]
        groups = splits.groups_of("clean", clean)
        doubtful = clean.column("id")[np.isin(groups, groups[clean.rows_at(doubtful)])].tolist()
    root = max(1.0, float(scores.column("weight").sum()) / len(scores.classes)) ** 0.5
    scale = float(np.clip(CONSTANTS.scale_per_root * root, *CONSTANTS.scales))
    lean = min(CONSTANTS.max_lean, CONSTANTS.lean_times_root / root)
    return Guidance(scores, by_class=True, doubtful=tuple(doubtful), scale=scale, lean=lean)


def _by_the_pass(listener: Listener, images: int, rows: int) -> Listener:
    """Report all the passes over `rows` as one over `images`."""
    done = 0

    def listen(event: Event) -> None:
        nonlocal done
        before, done = done, done + event.images * images
        listener(Event(done // (rows * PASSES) - before // (rows * PASSES)))

    return listen


AUTO = Method(
    score,
    classifier="cosine",
    sections=("auto",),
    uses_base=True,
    reads_words=True,
    by_likeness=False,
    relabels=True,
    mirrors=False,
)
