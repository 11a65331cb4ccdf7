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
from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.locations import Location
from weakshot.jobs.methods.verdict import judge
from weakshot.jobs.output.display import Display
from weakshot.jobs.pipeline.context import Job
from weakshot.jobs.pipeline.schedules import fit_to_data
from weakshot.jobs.run.checks import EVALUATION_ROLES, training_roles
from weakshot.jobs.stages.classifier import TrainedClassifier, train_classifier
from weakshot.jobs.stages.embed import embed
from weakshot.jobs.stages.evaluate import class_logits
from weakshot.jobs.stages.subsets import keep_only

MAX_PER_CLASS = 500
"""The web images that an estimate trains on."""
FOLDS, LARGE_FOLDS, LARGE = 3, 2, 50_000


def compare(job: Job, classifier: TrainedClassifier) -> dict[str, Any]:
    """The entries `baselines` and `estimate` of metrics.json, where they can be had."""
    settings = job.config.report
    role = next((role for role in reversed(EVALUATION_ROLES) if role in job.sets), None)
    if role is None:
        if not settings.estimate or len(job.sets.get("clean", ())) < FOLDS:
            return {}
        return _estimate(job, classifier)
    if not settings.baselines:
        return {}
    frozen, target = _frozen(job), embed(job, role, job.backbone)

    def build(folder: Location, listener: Listener) -> dict[str, Any]:
        counted = target.labels(classifier.classes) >= 0
        hits = {name: _hits(job, own, target)[counted] for name, own in _baselines(frozen).items()}
        return {"top1": {name: 100 * float(own.mean()) for name, own in hits.items()}}

    depends = (_identity(_as_plain(frozen)), target.fingerprint)
    top1 = job.stage("train baselines", "baselines", 1, depends, build).facts["top1"]
    return {"baselines": {"on": role, **top1}}


def _estimate(job: Job, classifier: TrainedClassifier) -> dict[str, Any]:
    """Redo scoring and training without each fold of the clean images, and classify that fold."""
    frozen, baselines = _frozen(job), job.config.report.baselines
    web, clean = (embed(job, role, job.backbone) for role in ("web", "clean"))
    groups = job.groups_of("clean", clean)

    def build(folder: Location, listener: Listener) -> dict[str, Any]:
        sampled = _sample(web, job)
        keep_only(frozen, "web", sampled)
        folds = deal(groups, FOLDS if sampled.sum() <= LARGE else LARGE_FOLDS)
        hits: Counter[str] = Counter()
        for held in (folds == fold for fold in np.unique(folds)):
            part = without_shots(frozen, clean, held)
            trained = {"top1": train_classifier(part, judge(part).guidance)}
            for name, own in (trained | (_baselines(part) if baselines else {})).items():
                hits[name] += int(_hits(job, own, clean)[held].sum())
        return {"hits": hits}

    if len(np.unique(groups)) < 2:  # They are copies of one picture.
        return {}
    depends = (_identity(frozen), classifier.head.fingerprint, baselines)
    hits = job.stage("estimate accuracy", "estimate", 1, depends, build).facts["hits"]
    top1 = {name: 100 * count / len(clean) for name, count in hits.items()}
    low, high = wilson_interval(hits["top1"], len(clean))
    estimate = {"top1": top1.pop("top1"), "low": low, "high": high, "images": len(clean)}
    return {"estimate": estimate} | ({"baselines": {"on": "clean", **top1}} if top1 else {})


def _frozen(job: Job) -> Job:
    """A silent job on the same sets, as features."""
    config = replace(job.config, features=replace(job.config.features, pca=None))
    if config.finetune:
        config = replace(config, finetune=False, epochs=None, train=TrainSettings())
    roles = set(training_roles(config, job.sets))
    if "base" in job.sets and config.method in ("auto", "simtrans"):
        roles.add("base")
    sets: dict[str, Samples] = {role: embed(job, role, job.backbone) for role in sorted(roles)}
    quiet = Job(fit_to_data(config, sets), job.store, Display(quiet=True), job.workers, sets=sets)
    return replace(quiet, withheld=job.withheld, verified=job.verified, groups=job.groups)


def _as_plain(job: Job) -> Job:
    config = replace(job.config, method="plain", train=replace(job.config.train, classifier=None))
    return replace(job, config=fit_to_data(config, job.sets))


def _identity(job: Job) -> object:
    config = job.config
    stores = [store.fingerprint for store in job.sets.values() if isinstance(store, FeatureStore)]
    how = (config.train, config.epochs, config.generalized, config.features, config.seed)
    return stores, how, job.withheld.tolist()


def _baselines(job: Job) -> dict[str, TrainedClassifier]:
    trained = {"plain": train_classifier(_as_plain(job))}
    if "clean" in job.sets:
        config = replace(job.config, epochs=None, generalized=False, train=TrainSettings())
        alone = replace(job, config=config, sets={"clean": job.sets["clean"]})
        trained["clean_only"] = train_classifier(_as_plain(alone))
    return trained


def _hits(job: Job, classifier: TrainedClassifier, store: FeatureStore) -> np.ndarray:
    chunks = class_logits(classifier, store, job.workers.device)
    answers = [logits.argmax(1).numpy() for _, logits in chunks]
    return np.concatenate(answers) == store.labels(classifier.classes)


def _sample(web: FeatureStore, job: Job) -> np.ndarray:
    kept, rng = web.among(np.array(list(job.verified), np.int64)), generator(0, "estimate")
    for rows in web.class_rows():
        kept[rng.permutation(rows)[:MAX_PER_CLASS]] = True
    return kept


def without_shots(job: Job, clean: Samples, held: np.ndarray) -> Job:
    """The job without these clean images, and with their copies on the web kept from training."""
    web = job.sets["web"]
    copied = np.isin(job.groups_of("web", web), job.groups_of("clean", clean)[held])
    withheld = np.union1d(job.withheld, web.column("id")[copied])
    part = replace(job, sets=dict(job.sets), withheld=withheld)
    keep_only(part, "clean", ~held)
    return part
