"""SimNoiPro under many pairs of α and β at once, for searches. Only the classifiers come out."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from weakshot.core.errors import UsageError
from weakshot.core.objectives.losses import class_balance
from weakshot.core.objectives.stacked import StackedClassification, StackedHead
from weakshot.core.ops.tiles import TILE_VALUES
from weakshot.core.progress import Listener
from weakshot.core.scoring.relevance.losses import loss_weights
from weakshot.core.settings import SimNoiProSettings
from weakshot.data_pipes.loader.features import FeatureStore, pooled_mean
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.weights import load_head
from weakshot.distributed.runtime.memory import keeping_freed_memory
from weakshot.distributed.tasks.per_class import map_classes
from weakshot.distributed.tasks.relevance import StackedRelevanceTask
from weakshot.jobs.config import Config
from weakshot.jobs.methods.relevance import relevance_task
from weakshot.jobs.pipeline import RunContext, Splits, trained_classes, training_roles
from weakshot.jobs.stages.classifier import ClassifierPlan, Guidance, chunks_with
from weakshot.jobs.stages.embed import embed

VERSION = 2
PAIRS = ("simnoipro.alpha", "simnoipro.beta")
STACK = 64
"""The pairs that train together. More would leave the caches, and keep fewer workers busy."""


def can_sweep(config: Config, varied: Collection[str]) -> bool:
    """Whether `sweep` gives what separate runs would, for points that vary these settings."""
    is_plain = not (config.finetune or config.other or config.reviewed)
    has_cosines = config.train.classifier != "linear"
    return config.method == "simnoipro" and is_plain and has_cosines and {*varied} <= {*PAIRS}


def sweep(
    context: RunContext,
    splits: Splits,
    config: Config,
    settings: Sequence[SimNoiProSettings],
    tested: FeatureStore,
    measure: Callable[[Tensor, np.ndarray], Any],
    depends: object = None,
) -> list[Any]:
    """Score and train under each of `settings`, and measure each classifier, as one stage.

    Args:
        context: Runs the stage.
        splits: The sets to train on.
        config: The complete config, for which `can_sweep` holds.
        settings: They differ only in α and β.
        tested: The features to measure on.
        measure: From one classifier's logits [n, C] and the labels [n] to a JSON value. A label is
            -1 for a class that was not trained.
        depends: Whatever tells `measure` from others.
    """
    stores = [embed(context, splits, config, role) for role in training_roles(config, splits)]
    data = [store.fingerprint for store in (*stores, tested)], splits.withheld.tolist()
    how = (config.relevance, config.features, config.train, config.epochs, config.seed)
    identity = (data, how, [*settings], config.engine.precision)

    def build(folder: Location, listener: Listener) -> dict[str, Any]:
        task = StackedRelevanceTask(
            relevance_task(context, splits, config)[0],
            torch.tensor([*map(loss_weights, settings)]).T,
            config.engine.precision == "bfloat16",
        )
        with keeping_freed_memory():
            relevance = map_classes(context.workers, task, stores[0].class_rows(), listener)
            if not np.isfinite(relevance).all():
                raise UsageError("simnoipro diverged. Lower any rate that you raised.")
            head = train_stacked(context, splits, config, relevance, identity)
        labels = tested.labels(trained_classes(config, splits))
        return {"measured": [measure(logits, labels) for logits in stacked_logits(head, tested)]}

    stage = context.stage("sweep", "sweep", VERSION, (identity, depends), build, len(stores[0]))
    return stage.facts["measured"]


def train_stacked(
    context: RunContext, splits: Splits, config: Config, relevance: np.ndarray, depends: object
) -> StackedHead:
    """Train a classifier for each column of the web images' `relevance` [N, S] (Eq. 7).

    `depends` must cover the relevance, the features and the settings of training.
    """
    plan, count = ClassifierPlan.of(config, splits, Guidance()), relevance.shape[1]
    stores = [embed(context, splits, config, role) for role in plan.roles]
    classes, labels, unguided = plan.targets(splits, stores)
    weights = unguided[:, None].repeat(count, 1)
    weights[: len(relevance)] *= relevance
    for column in torch.from_numpy(weights).T:
        column.copy_(class_balance(torch.from_numpy(labels), column.double()))
    centre = torch.from_numpy(pooled_mean(stores) * config.features.centre)

    def build() -> StackedClassification:
        head = StackedHead(len(classes), count, centre)
        head.start_from_prototypes(chunks_with(stores, labels, weights))
        return StackedClassification(head, plan.settings, config.engine.precision == "bfloat16")

    trained = plan.train_on_features(
        context, config, "train classifiers", depends, build, stores, (labels, weights)
    )
    head = StackedHead(len(classes), count, centre)
    head.load_state_dict(load_head(trained.path))
    return head.requires_grad_(False)


def stacked_logits(head: StackedHead, store: FeatureStore) -> Iterator[Tensor]:
    """Yield each classifier's logits [n, C] of a store's features."""
    features = torch.cat([torch.from_numpy(chunk) for _, chunk in store.chunks()])
    for weight in head.weight.split(max(1, TILE_VALUES // (len(store) * len(head.weight))), 1):
        part = StackedHead(len(weight), weight.shape[1], head.unit.centre).requires_grad_(False)
        part.weight.copy_(weight)
        yield from part(features).unbind(2)
