"""SimTrans with a fixed metric in SimNet's place, on the features of a classifier (its Table 4)."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from weakshot.core.objectives.base import Batch
from weakshot.core.objectives.losses import graph_regulariser
from weakshot.core.ops.tiles import row_tiles
from weakshot.core.scoring.simtrans import unit_mean
from weakshot.jobs.methods.baselines.objective import Adapting, Baseline, mean_cross_entropy
from weakshot.jobs.methods.baselines.trainer import BaselineTrainer

MIN_DISTANCE = 0.1
Metric = Callable[[Tensor, Tensor], Tensor]
"""Unit rows [m, D] and [M, D] -> [m, M]."""


def by_cosine(rows: Tensor, columns: Tensor) -> Tensor:
    return (rows @ columns.T).clamp_min(0)


def by_distance(rows: Tensor, columns: Tensor) -> Tensor:
    """The reciprocal of the distance, and 0 between an image and itself or its copies."""
    distance = (2 - 2 * rows @ columns.T).clamp_min(0).sqrt()
    return torch.where(distance < MIN_DISTANCE, 0, 1 / distance)


def class_weights(metric: Metric, x: Tensor) -> Tensor:
    """Return SimTrans's Eq. 1 for one class's unit rows [M, D]: weights [M] with a mean of 1."""
    return unit_mean(torch.cat([metric(x[rows], x).mean(1) for rows in row_tiles(len(x), len(x))]))


class CosineSource(Baseline):
    """Eq. 4, with the extras `trust` (w̄), `source` (unit features) and `graph` (α and a switch)."""

    metric = staticmethod(by_cosine)

    def loss(self, step: int, batch: Batch, *more: Batch) -> Tensor:
        x, extras = self.represent(batch.inputs), batch.extras
        weights, (alpha, unit) = extras["weights"] * extras["trust"], extras["graph"][0]
        fit = mean_cross_entropy(self.head.linear(x), batch.labels, weights)
        x = torch.where(unit > 0, normalize(x - x.mean(0), dim=1, eps=1e-6), x)
        # A metric has no scale of its own. SimNet's mean is about the share of similar pairs.
        similarity = self.metric(extras["source"], extras["source"])
        similar = (batch.labels[:, None] == batch.labels).float().mean()
        similarity = similarity * similar / similarity.mean().clamp_min(1e-12)
        return fit + alpha * graph_regulariser(similarity, x, x) / len(x) ** 2


class EuclideanSource(CosineSource):
    metric = staticmethod(by_distance)


def cosine(trainer: BaselineTrainer) -> Tensor:
    return _run(trainer, CosineSource)


def euclidean(trainer: BaselineTrainer) -> Tensor:
    return _run(trainer, EuclideanSource)


def _run(trainer: BaselineTrainer, objective: type[CosineSource]) -> Tensor:
    (source,), settings = trainer.fit(Adapting, trainer.base), trainer.config.simtrans
    x, trust = trainer.represent(source, trainer.train), np.ones(len(trainer.train), np.float32)
    x = normalize(x - x.mean(0))
    for rows in trainer.train.class_rows():
        trust[rows] = class_weights(objective.metric, x[rows]).cpu().numpy()
    graph = np.tile(np.array([settings.alpha, settings.unit_features], np.float32), (len(x), 1))
    extras = {"trust": trust, "source": x.cpu().numpy(), "graph": graph}
    return trainer.logits(trainer.fit(objective, extras=extras)[0])
