"""One trial: a point's settings, scored on the folds."""

import math
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from weakshot.data_pipes.storage.store import Store
from weakshot.distributed.workers.base import Workers
from weakshot.distributed.workers.tune import BUDGETS
from weakshot.jobs.config import Config, with_settings
from weakshot.jobs.output.display import Display
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.run.fit import complete_config, fit
from weakshot.jobs.run.plan import check_classes, plan_run
from weakshot.jobs.run.run import open_run
from weakshot.jobs.stages.evaluate import evaluate_classifier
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
    """The function that Tune calls for each point. `way` and `classes` are as for `folds_of`."""

    config: Config
    metric: str
    way: str
    classes: Sequence[str] | None
    folds: Sequence[Splits] | None
    """None if they depend on the point."""

    def __call__(self, point: Point, budget: int, workers: Workers) -> float:
        """Return the point's `metric`, averaged over the folds' validation images.

        A small budget takes the first folds or, with only one fold, a share of the epochs.
        """
        config = with_settings(self.config, point)
        folds, share = self.folds or self._folds_for(config, workers), budget / BUDGETS[-1]
        if len(folds) > 1:
            folds, share = folds[: BUDGETS.index(budget) + 1], 1
        context = RunContext(Store(config.store_folder()), workers)
        results = [_accuracy(context, fold, config, share) for fold in folds]
        scores, images = ([result[name] for result in results] for name in (self.metric, "images"))
        return float(np.average(scores, weights=images))

    def _folds_for(self, config: Config, workers: Workers) -> list[Splits]:
        quiet = Display(quiet=True)
        with tempfile.TemporaryDirectory(prefix="weakshot-") as scratch:
            plan = plan_run(replace(config, out=scratch, workers=1, address=None), quiet)
            with open_run(plan, quiet, workers) as (context, splits, config):
                return folds_of(context, splits, config, plan, self.way, self.classes)


def _accuracy(context: RunContext, fold: Splits, config: Config, share: float) -> dict[str, float]:
    """Fit without the fold's `val` set for a `share` of the epochs, and measure on that set."""
    training = fold.only(fold.keys() - {"val"})
    config = complete_config(training, config)
    check_classes(config, training.class_counts())
    config = replace(config, epochs=math.ceil(share * (config.epochs or 1)))
    classifier = fit(context, training, config).classifier
    return evaluate_classifier(context, fold, config, "val", classifier)
