"""`auto`: every kind of evidence that the run has, weighed by the data itself."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from weakshot.core.progress import Event, Listener, ignore
from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.decisions import OK, Beliefs, decide
from weakshot.core.scoring.auto.diagnoses import (
    confusion,
    doubtful_shots,
    junk_classes,
    twin_classes,
)
from weakshot.core.scoring.auto.model import PASSES
from weakshot.data_pipes.loader.features import FeatureStore
from weakshot.distributed.tasks.auto import Fitted, PartInputs, fit_part, judge_part
from weakshot.distributed.tasks.rows import workers_for
from weakshot.jobs.config import Config
from weakshot.jobs.methods import Method, Scoring, auto_results
from weakshot.jobs.methods.auto_inputs import Inputs
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.stages.classifier import Guidance
from weakshot.jobs.stages.cross_fit import cross_fitted
from weakshot.jobs.stages.embed import embed
from weakshot.jobs.stages.scores import Scored, Scores, neighbours_of, score_stage

VERSION = 13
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
        ("auto", VERSION, config.seed, config.features, config.other, neighbours.folder.name),
        [store.fingerprint for store in stores.values()],
        [words and words.fingerprint for words in (splits.views, splits.captions)],
        (splits.withheld.tolist(), sorted(splits.verified.items())),
        *sorted(without),
    )
    return score_stage(context, config, stores["web"], depends, partial(_judge, inputs))


def _judge(inputs: Inputs, listener: Listener) -> Scored:
    """Fit the model on one part, once more if some shots are doubtful, and decide on all rows."""
    data, classes = inputs.labelling(), inputs.classes
    workers = workers_for(inputs.workers, data.web)
    rows, first = (parts := inputs.parts(data))[0]

    def fit(part: PartInputs, listener: Listener) -> Fitted:
        return workers.alone(partial(fit_part, part, inputs.config.seed), listener)

    fitted = fit(first, _by_the_pass(listener, int(first.owned[: first.data.web].sum()), len(rows)))
    if (doubtful := doubtful_shots(fitted.candidates, first.data)).any():
        data = inputs.labelling(doubtful[first.data.web :].numpy())
        rows, first = (parts := inputs.parts(data))[0]
        fitted = fit(first, ignore)
    others = workers.map(partial(judge_part, fitted.model), [p for _, p in parts[1:]], listener)
    order = torch.cat([numbers[part.owned] for numbers, part in parts]).argsort()
    beliefs = Beliefs(*(torch.cat(c)[order] for c in zip(fitted.beliefs, *others, strict=True)))
    del parts, others, order

    # The first part is a fair sample, so it serves for what is said of whole classes.
    candidates, sample = fitted.candidates, data.take(rows, rows.device)
    junk = junk_classes(candidates, sample, inputs.cohesions(), inputs.misnamed())
    decisions = decide(beliefs, data, junk, inputs.leaders)
    findings = {
        "junk": [classes[number] for number in junk.nonzero()[:, 0]],
        "twins": [(classes[a], classes[b]) for a, b in twin_classes(candidates, sample)],
        "shots": auto_results.doubts(inputs.stores.get("clean"), candidates, doubtful, classes),
        "shares": fitted.findings,
        "confusion": confusion(candidates, sample, decisions.issue[rows[: sample.web]] == OK),
    }
    return auto_results.scored(decisions, beliefs, data, classes)._replace(findings=findings)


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
