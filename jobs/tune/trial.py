"""One trial: a point's settings, scored on the folds."""

import json
import math
import tempfile
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from weakshot.core.errors import UsageError
from weakshot.core.progress import Event
from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.store import Store
from weakshot.distributed.runtime.devices import WorkerContext
from weakshot.distributed.workers.base import Workers
from weakshot.distributed.workers.tune import BUDGETS, Report
from weakshot.jobs.config import Config, with_settings
from weakshot.jobs.methods.sweep import sweep
from weakshot.jobs.output.display import Display
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.run.fit import complete_config, fit_classifier
from weakshot.jobs.run.plan import check_classes, plan_run
from weakshot.jobs.run.run import open_run
from weakshot.jobs.stages.embed import embed
from weakshot.jobs.stages.evaluate import class_logits
from weakshot.jobs.tune.confident import Confident
from weakshot.jobs.tune.measures import Measured, blocks_of, combine, measure
from weakshot.jobs.tune.space import Point
from weakshot.jobs.tune.validation import folds_of

_SHAPE_THE_DATA = (
    *("web", "base", "clean", "reviewed", "other", "backbone", "image_size", "finetune", "seed"),
    *("generalized", "pack.", "duplicates.", "network.pretrained", "engine.precision"),
    *("engine.int8", "engine.decoder", "method", "text_model", "classes", "names."),
)


def shapes_the_data(names: Sequence[str]) -> bool:
    """Whether varying these settings changes the folds, so that each trial must make its own."""
    return any(name.startswith(_SHAPE_THE_DATA) for name in names)


def shapes_the_backbone(names: Collection[str]) -> bool:
    """Whether varying these settings changes which backbone is loaded."""
    return not {"backbone", "image_size", "finetune", "network.pretrained"}.isdisjoint(names)


@dataclass(frozen=True)
class Trial:
    """The function that Tune calls for each point. Its later fields are as for `folds_of`."""

    config: Config
    metric: str
    folds: Sequence[Splits] | None
    """None if they depend on the point."""
    way: str
    classes: Sequence[str] | None = None
    confident: Confident | None = None

    def __call__(self, point: Point, budget: int, workers: Workers) -> tuple[float, Measured]:
        """Return the point's `metric` over the folds' validation images, and its sums.

        A small budget takes a share of the steps or, on a frozen backbone, the first of many folds.
        """
        config = with_settings(self.config, point)
        folds, share = self.folds or self._folds_for(config, workers), budget / BUDGETS[-1]
        if len(folds) > 1 and not config.finetune:
            folds, share = folds[: BUDGETS.index(budget) + 1], 1
        context = RunContext(Store(config.store_folder()), workers, share=share)
        return combine(self.metric, [self._on_fold(context, fold, config) for fold in folds])

    def whole(self, point: Point, workers: Workers) -> Report:
        """Run a trial to its end, which Ray Tune might not."""
        began = time.monotonic()
        try:
            score, details = self(point, BUDGETS[-1], workers)
            return Report(point, BUDGETS[-1], score, time.monotonic() - began, "", details)
        except UsageError as error:
            return Report(point, BUDGETS[-1], math.nan, time.monotonic() - began, str(error), {})

    def together(self, points: Sequence[Point], worker: WorkerContext) -> None:
        """Report what whole trials would, for points that `can_sweep` allows."""
        workers = Workers(worker.world.device)
        try:
            reports = self._swept(points, workers)
        except UsageError:  # One point that diverges must not fail the others.
            reports = [self.whole(point, workers) for point in points]
        worker.report(Event(note=json.dumps(reports)))

    def _swept(self, points: Sequence[Point], workers: Workers) -> list[Report]:
        assert self.folds is not None
        began, by_fold = time.monotonic(), []
        context = RunContext(Store(self.config.store_folder()), workers)
        settings = [with_settings(self.config, point).simnoipro for point in points]
        for fold in self.folds:
            training, config = _training(fold, self.config)
            val = embed(context, fold, config, "val")
            measured = partial(measure, self.metric, blocks_of(val), self._verified(fold, val))
            by_fold.append(sweep(context, training, config, settings, val, measured, self.metric))
        results = [combine(self.metric, folds) for folds in zip(*by_fold, strict=True)]
        seconds = (time.monotonic() - began) / len(points)
        return [
            Report(p, BUDGETS[-1], r[0], seconds, "", r[1])
            for p, r in zip(points, results, strict=True)
        ]

    def _on_fold(self, context: RunContext, fold: Splits, config: Config) -> Measured:
        training, config = _training(fold, config)
        classifier = fit_classifier(context, training, config)
        val = embed(context, fold, config, "val", classifier.backbone, "classifier")
        logits = torch.cat(
            [part for _, part in class_logits(classifier, val, context.workers.device)]
        )
        labels = val.labels(classifier.classes)
        return measure(self.metric, blocks_of(val), self._verified(fold, val), logits, labels)

    def _verified(self, fold: Splits, val: Samples) -> np.ndarray:
        """The mask [N] of the validation images that are not merely confident web images."""
        is_mixed = self.way == "shots"
        return val.among(fold.groups["clean"].column("id")) if is_mixed else np.ones(len(val), bool)

    def _folds_for(self, config: Config, workers: Workers) -> list[Splits]:
        quiet = Display(quiet=True)
        with tempfile.TemporaryDirectory(prefix="weakshot-") as scratch:
            plan = plan_run(replace(config, out=scratch, workers=1, address=None), quiet)
            with open_run(plan, quiet, workers) as (context, splits, config):
                return folds_of(
                    context, splits, config, plan, self.way, self.classes, self.confident
                )[0]


def _training(fold: Splits, config: Config) -> tuple[Splits, Config]:
    """The fold without its `val` set, and the config as it is completed for that."""
    training = fold.only(fold.keys() - {"val"})
    config = complete_config(training, config)
    check_classes(config, training.class_counts())
    return training, config
