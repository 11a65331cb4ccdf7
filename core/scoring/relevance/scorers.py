"""The relevance scorers: the two papers' methods, and SimNoiPro's baselines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from weakshot.core.scoring.relevance import cpu
from weakshot.core.scoring.relevance.episodes import Episode, Episodes
from weakshot.core.scoring.relevance.gcn import fit_relevance
from weakshot.core.scoring.relevance.losses import binary_loss, similarity_loss
from weakshot.core.settings import RelevanceSettings, SimNoiProSettings

CLASS_BY_CLASS = {"cpu"}
"""The devices on which the GCN is faster for one class at a time than for a batch."""
PROPAGATION = 0.9  # Label propagation's α: the weight of a row's neighbours.
_SOLVER_STEPS = 40  # The condition number is at most 19, so the error falls by 0.63 a step.


@dataclass(frozen=True)
class Options:
    """The settings that any scorer may read."""

    relevance: RelevanceSettings
    simnoipro: SimNoiProSettings
    seed: int


def _simnoipro(batch: Episodes, options: Options) -> Tensor:
    if batch.owner.device.type in CLASS_BY_CLASS:
        return _one_by_one(
            batch, options, lambda e: cpu.similarity_slope(e, options.simnoipro, options.seed)
        )
    loss = similarity_loss(batch, options.simnoipro, options.seed)
    return fit_relevance(batch, loss, options.relevance, options.seed)


def _gcn(batch: Episodes, options: Options) -> Tensor:
    """Without a graph Ã is the identity, and this is the MLP baseline."""
    weight = options.relevance.noisy_weight
    if batch.owner.device.type in CLASS_BY_CLASS:
        return _one_by_one(batch, options, lambda e: cpu.binary_slope(e, weight))
    return fit_relevance(batch, binary_loss(batch, weight), options.relevance, options.seed)


def _one_by_one(batch: Episodes, options: Options, slope: Callable[[Episode], cpu.Slope]) -> Tensor:
    fitted = [cpu.fit_class(e, slope, options.relevance, options.seed) for e in batch.episodes]
    return batch.from_web_values(fitted)


def _similarity(batch: Episodes, options: Options) -> Tensor:
    return (batch.features @ batch.spread(batch.clean_prototype).mT)[..., 0].clamp(0, 1)


def _constant(batch: Episodes, options: Options) -> Tensor:
    return batch.features.new_full(batch.position.shape, options.relevance.constant)


def _propagation(batch: Episodes, options: Options) -> Tensor:
    """Solve (I - 0.9 D^-½ A D^-½) r = y, with y = 1 on clean rows, by conjugate gradients."""
    y = batch.is_clean.to(batch.features)
    scale = batch.neighbour_sums(torch.ones_like(y)).rsqrt().nan_to_num(posinf=0)

    def dot(left: Tensor, right: Tensor) -> Tensor:
        return batch.spread(batch.total((left * right).sum(1))).clamp_min(1e-30)

    solution, residual, direction, error = torch.zeros_like(y), y, y, dot(y, y)
    for _ in range(_SOLVER_STEPS):
        image = direction - PROPAGATION * scale * batch.neighbour_sums(scale * direction)
        length = error / dot(direction, image)
        solution, residual = solution + length * direction, residual - length * image
        error, before = dot(residual, residual), error
        direction = residual + error / before * direction
    return solution.clamp_min(0)


class Scorer(NamedTuple):
    """A relevance method and its traits. `relevance` returns a raw [tiles, TILE]."""

    relevance: Callable[[Episodes, Options], Tensor]
    needs_graph: bool
    rescaled: bool
    """Whether the relevance is stretched over 0 to 1 in each class by default."""
    is_constant: bool = False
    """Whether it ignores the images."""


SCORERS = {
    "simnoipro": Scorer(_simnoipro, needs_graph=True, rescaled=True),
    "gcn": Scorer(_gcn, needs_graph=True, rescaled=False),
    "mlp": Scorer(_gcn, needs_graph=False, rescaled=False),
    "label-propagation": Scorer(_propagation, needs_graph=True, rescaled=True),
    "similarity": Scorer(_similarity, needs_graph=False, rescaled=False),
    "beta-weighting": Scorer(_constant, needs_graph=False, rescaled=False, is_constant=True),
    "clean-prototype": Scorer(_similarity, needs_graph=False, rescaled=False),
}


def relevance_of(name: str, episodes: Sequence[Episode], options: Options) -> list[Tensor]:
    """Score each episode's web rows with the method `name`, a key of SCORERS.

    Returns a tensor [web rows] for each episode, with values from 0 to 1. Every episode needs at
    least one web row and one clean row.
    """
    scorer, batch = SCORERS[name], Episodes(episodes)
    relevance, rescale = scorer.relevance(batch, options), options.relevance.rescale
    if scorer.rescaled if rescale is None else rescale:
        minimum, greatest = batch.web_range(relevance)
        relevance = torch.where(
            greatest > minimum, (relevance - minimum) / (greatest - minimum), relevance
        )
    return batch.web_values(relevance.clamp(0, 1))
