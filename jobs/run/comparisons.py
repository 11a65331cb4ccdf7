"""What puts a run's accuracy in context: two baselines, and an estimate without a test set.

Both work on the given backbone's frozen features, whether or not the run fine-tunes.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from weakshot.core.objectives.metrics import wilson_interval
from weakshot.core.progress import Listener
from weakshot.core.rng import generator
from weakshot.core.scoring.auto.rows import deal
from weakshot.core.settings import TrainSettings
from weakshot.data_pipes.loader.features import FeatureStore
from weakshot.data_pipes.storage.locations import Location
from weakshot.jobs.config import Config
from weakshot.jobs.methods import method_named
from weakshot.jobs.pipeline import EVALUATION_ROLES, RunContext, Splits, training_roles
from weakshot.jobs.run.fit import complete_config, fit
from weakshot.jobs.stages.classifier import TrainedClassifier
from weakshot.jobs.stages.embed import embed
from weakshot.jobs.stages.evaluate import class_logits
from weakshot.jobs.stages.subsets import hold_out_shots, keep_rows

MAX_PER_CLASS = 500
"""The most web images of a class that the estimate trains on, besides reviewed ones."""
FOLDS, LARGE_FOLDS, LARGE = 3, 2, 50_000
"""Each fold repeats `fit`, so a sample of more than LARGE web images gets fewer of them."""


def compare(
    context: RunContext, splits: Splits, config: Config, classifier: TrainedClassifier
) -> dict[str, Any]:
    """Return the entries `baselines` and `estimate` of metrics.json, where they can be had.

    With a test or validation set, the baselines are measured on that. Otherwise the run and its
    baselines are cross-validated on the clean images.
    """
    settings = config.report
    role = next((role for role in reversed(EVALUATION_ROLES) if role in splits), None)
    if role is None:
        if not settings.estimate or len(splits.get("clean", ())) < FOLDS:
            return {}
        return _estimate(context, splits, config, classifier)
    if not settings.baselines:
        return {}
    target = embed(context, splits, config, role)
    frozen, config = _frozen(context, splits, config)

    def build(folder: Location, listener: Listener) -> dict[str, Any]:
        counted = target.labels(classifier.classes) >= 0
        baselines = _baselines(context.silent(), frozen, config)
        hits = {name: _hits(context, head, target)[counted] for name, head in baselines.items()}
        return {"top1": {name: 100 * float(hit.mean()) for name, hit in hits.items()}}

    depends = (_identity(frozen, _as_plain(frozen, config)), target.fingerprint)
    top1 = context.stage("train baselines", "baselines", 1, depends, build).facts["top1"]
    return {"baselines": {"on": role, **top1}}


def _estimate(
    context: RunContext, splits: Splits, config: Config, classifier: TrainedClassifier
) -> dict[str, Any]:
    """Redo `fit` without each fold of the clean images, and classify that fold."""
    frozen, config = _frozen(context, splits, config)
    web, clean = (embed(context, frozen, config, role) for role in ("web", "clean"))
    groups, baselines = frozen.groups_of("clean", clean), config.report.baselines

    def build(folder: Location, listener: Listener) -> dict[str, Any]:
        silent, sampled = context.silent(), _sample(frozen, web)
        sample = keep_rows(silent, frozen, "web", sampled)
        folds = deal(groups, FOLDS if sampled.sum() <= LARGE else LARGE_FOLDS)
        hits: Counter[str] = Counter()
        for held in (folds == fold for fold in np.unique(folds)):
            rest = hold_out_shots(silent, sample, held)
            heads = {"top1": fit(silent, rest, config).classifier}
            heads |= _baselines(silent, rest, config) if baselines else {}
            for name, head in heads.items():
                hits[name] += int(_hits(context, head, clean)[held].sum())
        return {"hits": hits}

    if len(np.unique(groups)) < 2:  # They are copies of one picture.
        return {}
    depends = (_identity(frozen, config), classifier.head.fingerprint, baselines)
    hits = context.stage("estimate accuracy", "estimate", 1, depends, build).facts["hits"]
    top1 = {name: 100 * count / len(clean) for name, count in hits.items()}
    low, high = wilson_interval(hits["top1"], len(clean))
    estimate = {"top1": top1.pop("top1"), "low": low, "high": high, "images": len(clean)}
    return {"estimate": estimate} | ({"baselines": {"on": "clean", **top1}} if top1 else {})


def _frozen(context: RunContext, splits: Splits, config: Config) -> tuple[Splits, Config]:
    """Return the sets that `fit` reads as features after any PCA, and the config for those."""
    roles = set(training_roles(config, splits))
    if "base" in splits and method_named(config.method).uses_base:
        roles.add("base")
    frozen = replace(
        splits,
        sets={role: embed(context, splits, config, role) for role in sorted(roles)},
        backbone=None,
    )
    config = replace(config, features=replace(config.features, pca=None))  # It has been applied.
    if config.finetune:
        config = replace(config, finetune=False, epochs=None, train=TrainSettings())
    return frozen, complete_config(frozen, config)


def _as_plain(splits: Splits, config: Config) -> Config:
    train = replace(config.train, classifier=None)
    return complete_config(splits, replace(config, method="plain", train=train))


def _identity(splits: Splits, config: Config) -> object:
    """Return what a head trained on these features depends on, for a stage's fingerprint."""
    stores = [store.fingerprint for store in splits.values() if isinstance(store, FeatureStore)]
    how = (config.train, config.epochs, config.generalized, config.features, config.seed)
    return stores, how, splits.withheld.tolist()


def _baselines(context: RunContext, splits: Splits, config: Config) -> dict[str, TrainedClassifier]:
    """`plain` on the same sets without their review, and `plain` on the clean images alone."""
    sides = {"plain": (replace(splits, verified={}), config)}
    if "clean" in splits:
        defaults = replace(config, epochs=None, generalized=False, train=TrainSettings())
        sides["clean_only"] = Splits({"web": splits["clean"]}), defaults
    return {
        name: fit(context, data, _as_plain(data, settings)).classifier
        for name, (data, settings) in sides.items()
    }


def _hits(context: RunContext, classifier: TrainedClassifier, store: FeatureStore) -> np.ndarray:
    """Return the mask [N] of the store's rows that the classifier gets right."""
    chunks = class_logits(classifier, store, context.workers.device)
    answers = [logits.argmax(1).numpy() for _, logits in chunks]
    return np.concatenate(answers) == store.labels(classifier.classes)


def _sample(splits: Splits, web: FeatureStore) -> np.ndarray:
    """Return the mask [N] of the web rows that the estimate trains on."""
    kept, rng = web.among(np.array(list(splits.verified), np.int64)), generator(0, "estimate")
    for rows in web.class_rows():
        kept[rng.permutation(rows)[:MAX_PER_CLASS]] = True
    return kept
