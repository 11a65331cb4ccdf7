"""One trial: a point's settings, scored on the folds."""

import math
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from weakshot.distributed.workers.base import Workers
from weakshot.distributed.workers.tune import BUDGETS
from weakshot.jobs.config.loading import with_settings
from weakshot.jobs.config.schema import Config
from weakshot.jobs.methods.verdict import judge
from weakshot.jobs.output.display import Display
from weakshot.jobs.pipeline.fold import Fold
from weakshot.jobs.pipeline.schedules import fit_to_data
from weakshot.jobs.run import checks
from weakshot.jobs.run.run import open_job, plan_run, settle
from weakshot.jobs.stages.classifier import train_classifier
from weakshot.jobs.stages.evaluate import evaluate_classifier
from weakshot.jobs.tune.space import Point
from weakshot.jobs.tune.validation import folds_of

_SHAPE_THE_DATA = (
    *("web", "base", "clean", "reviewed", "other", "backbone", "image_size", "finetune", "seed"),
    *("generalized", "pack.", "duplicates.", "network.pretrained", "engine.precision"),
    "engine.decoder",
)


def shapes_the_data(names: Sequence[str]) -> bool:
    return any(name.startswith(_SHAPE_THE_DATA) for name in names)


def shapes_the_backbone(names: Collection[str]) -> bool:
    return not {"backbone", "image_size", "finetune", "network.pretrained"}.isdisjoint(names)


@dataclass(frozen=True)
class Trial:
    config: Config
    metric: str
    way: str
    classes: Sequence[str] | None
    folds: Sequence[Fold] | None
    """None if they depend on the point."""

    def __call__(self, point: Point, budget: int, workers: Workers) -> float:
        """A small budget takes the first folds or, with only one, a share of the epochs."""
        config = with_settings(self.config, point)
        folds, share = self.folds or self._folds_for(config, workers), budget / BUDGETS[-1]
        if len(folds) > 1:
            folds, share = folds[: BUDGETS.index(budget) + 1], 1
        results = [_accuracy(config, fold, share, workers) for fold in folds]
        scores, images = ([own[name] for own in results] for name in (self.metric, "images"))
        return float(np.average(scores, weights=images))

    def _folds_for(self, config: Config, workers: Workers) -> list[Fold]:
        quiet = Display(quiet=True)
        with tempfile.TemporaryDirectory(prefix="weakshot-") as scratch:
            plan = plan_run(replace(config, out=scratch, workers=1, address=None), quiet)
            with open_job(plan, quiet, workers) as job:
                settle(job, plan.marks)
                return [*map(Fold.of, folds_of(job, self.way, self.classes))]


def _accuracy(config: Config, fold: Fold, share: float, workers: Workers) -> dict[str, float]:
    job = fold.job(config, Display(quiet=True), workers)
    val = job.sets.pop("val")
    checks.check_classes(config, {role: samples.classes for role, samples in job.sets.items()})
    config = fit_to_data(job.config, job.sets)
    job.config = replace(config, epochs=math.ceil(share * (config.epochs or 1)))
    classifier = train_classifier(job, judge(job).guidance)
    job.sets["val"] = val
    return evaluate_classifier(job, "val", classifier)
