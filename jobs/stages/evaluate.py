"""The evaluation stages. They only report: nothing that trains or selects reads them."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from weakshot.core.models.classifier import ClassifierHead
from weakshot.core.models.simnet import SimNetHead
from weakshot.core.objectives.metrics import (
    calibration_error,
    label_ranks,
    pair_counts,
    pair_metrics,
    top_k,
)
from weakshot.core.ops.tiles import TILE_VALUES
from weakshot.core.progress import Event, Listener
from weakshot.data_pipes.loader.features import CHUNK_ROWS, FeatureStore
from weakshot.data_pipes.loader.samplers import ClassBatches
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.weights import load_head
from weakshot.jobs.config import Config
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.stages.classifier import Trained, TrainedClassifier
from weakshot.jobs.stages.embed import embed

# The paper's protocol for pairs, whatever the batches were in training.
PAIR_BATCH, PAIR_CLASSES, PAIR_BATCHES = 100, 10, 200


def class_logits(
    classifier: TrainedClassifier, store: FeatureStore, device: torch.device
) -> Iterator[tuple[slice, Tensor]]:
    """Yield the store's rows a chunk at a time, each with its logits [n, C] on the CPU."""
    head = ClassifierHead.restore(load_head(classifier.head.path)).requires_grad_(False).to(device)
    size = min(CHUNK_ROWS, max(1, TILE_VALUES // len(classifier.classes)))
    for rows, features in store.chunks(size):
        yield rows, head(torch.from_numpy(features).to(device)).cpu()


def evaluate_classifier(
    context: RunContext,
    splits: Splits,
    config: Config,
    role: str,
    classifier: TrainedClassifier,
    temperature: float | None = None,
) -> dict[str, Any]:
    """Measure the classifier on one set. Images of classes that it lacks are left out.

    Returns:
        `top1`, `top5` and `balanced_top1` in percent, `images` and `per_class`. With `generalized`
        there are also `base_top1` and `novel_top1`, for the kinds of class that the set has. With
        a `temperature` there is `ece`, the calibration error of the probabilities under it.
    """
    store = embed(context, splits, config, role, classifier.backbone, "classifier")
    labels = store.labels(classifier.classes)
    counted = labels >= 0
    groups = _groups(splits, store) if config.generalized else {}

    def build(folder: Location, listener: Listener) -> dict[str, Any]:
        ranks, confidence = np.empty(len(store), np.int64), np.empty(len(store))
        for rows, logits in class_logits(classifier, store, context.workers.device):
            ranks[rows] = label_ranks(logits, torch.from_numpy(labels[rows].clip(0))).numpy()
            confidence[rows] = (
                (logits / (temperature or 1)).softmax(1).amax(1).nan_to_num(0).numpy()
            )
            listener(Event(len(logits)))
        metrics = {"top1": top_k(ranks[counted], 1), "top5": top_k(ranks[counted], 5)}
        metrics |= {f"{name}_top1": top_k(ranks[members], 1) for name, members in groups.items()}
        if temperature is not None:
            metrics["ece"] = calibration_error(confidence[counted], ranks[counted] == 0)
        per_class = {
            name: {"top1": top_k(ranks[rows.start : rows.stop], 1), "test_images": len(rows)}
            for name, rows in zip(store.classes, store.class_rows(), strict=True)
            if counted[rows.start]
        }
        metrics["balanced_top1"] = fmean(figures["top1"] for figures in per_class.values())
        return {"metrics": metrics | {"images": int(counted.sum()), "per_class": per_class}}

    if not counted.all():
        context.note(
            f"{(~counted).sum():,} {role} images are of base classes, and are left out of the "
            "accuracy. Add --generalized to classify those too."
        )
    depends: tuple[object, ...] = (classifier.head.fingerprint, store.fingerprint)
    depends += (_novel_classes(splits), list(groups))
    if temperature is not None:
        depends += (temperature,)
    stage = context.stage(f"evaluate {role}", "accuracy", 2, depends, build, len(store))
    return stage.facts["metrics"]


def evaluate_pairs(
    context: RunContext, splits: Splits, config: Config, role: str, simnet: Trained
) -> dict[str, Any]:
    """Return SimNet's pair precision, recall and F1 on one set, under `novel` and any `base`."""
    store = embed(context, splits, config, role, simnet.backbone, "SimNet")

    def build(folder: Location, listener: Listener) -> dict[str, Any]:
        head = SimNetHead.restore(load_head(simnet.head.path)).to(context.workers.device)
        labels = store.labels(store.classes)
        metrics = {
            name: measure_pairs(head, store, np.where(members, labels, -1))
            for name, members in _groups(splits, store).items()
        }
        return {"metrics": metrics}

    depends = (simnet.head.fingerprint, store.fingerprint, _novel_classes(splits))
    return context.stage("evaluate pairs", "pairs", 1, depends, build).facts["metrics"]


@torch.no_grad()
def measure_pairs(head: SimNetHead, store: FeatureStore, labels: np.ndarray) -> dict[str, Any]:
    """Return pair metrics over random batches of the rows whose label [N] is not -1."""
    sampler = ClassBatches(labels, PAIR_BATCH, PAIR_CLASSES, 0, "pairs")
    device = head.out.bias.device
    counts = torch.zeros(2, 2, dtype=torch.int64)
    for step in range(PAIR_BATCHES):
        rows = sampler.rows(step)
        logits = head(torch.from_numpy(store.file[rows]).to(device).float()).cpu()
        counts += pair_counts(logits, torch.from_numpy(labels[rows]), torch.from_numpy(rows))
    return pair_metrics(counts)


def _novel_classes(splits: Splits) -> list[str]:
    roles = [role for role in ("web", "clean") if role in splits]
    return sorted({name for role in roles for name in splits[role].classes})


def _groups(splits: Splits, store: FeatureStore) -> dict[str, np.ndarray]:
    """Masks of the base and the novel rows, for those that occur."""
    novel = store.labels(_novel_classes(splits)) >= 0
    return {name: mask for name, mask in (("base", ~novel), ("novel", novel)) if mask.any()}
