"""A mixture of right and wrong images on one axis: how well each fits its class.

The fit is scaled so that a usual right image has 1 and an unrelated one has 0. Right images have a
peak near 1, with a Gaussian upper side and a long lower tail. Wrong images are a Gaussian below.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.noise import minimise
from weakshot.core.scoring.auto.rows import Labelling

_GRID = torch.linspace(-80, 8, 441)
"""Where the right images' density is summed to normalise it, in deviations from its peak."""


class Mixture(NamedTuple):
    """What `fit_mixture` found."""

    log_odds: Tensor
    """[N]: that a row is right. Within a class it never falls as the fit rises."""
    separation: float
    """How many of their upper deviations the right images' peak lies above unrelated images."""


def fit_mixture(fit: Tensor, weights: Tensor, data: Labelling, *, related: bool) -> Mixture:
    """Fit the mixture, with a peak and a rate of wrong images for each class.

    Args:
        fit: Each row's fit to its class, [N].
        weights: Each row's weight as a web image of unknown truth, [N].
        data: Its shots and confirmed images count as right, and its rejected ones as wrong.
        related: Whether wrong images may lie as high as halfway to the right ones. Those cannot be
            told from the right images' tail, so that tail's length is then fixed. Otherwise the
            tail is fitted, and only a second peak near 0 counts as wrong.
    """
    priors, count, grid = CONSTANTS.mixture_priors, data.classes, _GRID.to(fit.device)
    shapes = dict.fromkeys(("class_peaks", "class_rates"), (count,))
    # Each parameter is held in deviations of its prior, which evens out L-BFGS's steps.
    free = {name: torch.zeros(shapes.get(name, ()), requires_grad=True) for name in priors}
    low = (weights @ (fit < 0.3).float() / weights.sum().clamp_min(1e-9)).clamp(0.02, 0.9)
    free["rate"].data += (low.logit() - priors["rate"][0]) / priors["rate"][1]
    highest = CONSTANTS.max_related_fit if related else CONSTANTS.max_unrelated_fit

    def values() -> dict[str, Tensor]:
        # The bound keeps a wild trial step of the line search finite.
        return {k: mean + sd * 6 * (free[k] / 6).tanh() for k, (mean, sd) in priors.items()}

    def terms(v: dict[str, Tensor], at: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log densities of right and of wrong images, and the prior log-odds of right."""
        tail = torch.tensor(CONSTANTS.right_tail) if related else v["log_tail"].exp()
        z = (at - v["peak"] - v["class_peaks"][labels]) / v["log_spread"].exp()
        total = (_log_right(grid, tail).exp().sum() * (grid[1] - grid[0])).log()
        wrong = torch.distributions.Normal(
            highest - softplus(v["wrong_mean"]) / 2, v["log_wrong_spread"].exp(), False
        )
        right = _log_right(z, tail) - total - v["log_spread"]
        return right, wrong.log_prob(at), -v["rate"] - v["class_rates"][labels]

    rows = (weights > 0.01).nonzero()[:, 0]
    step = -(-max(1, len(rows)) // CONSTANTS.max_sample_rows)
    rows = torch.cat([rows[::step], data.shots.nonzero()[:, 0]])
    is_shot, is_judged = data.shots[rows], data.reviewed[rows]
    is_right = data.known[rows] == data.labels[rows]
    counts, at, labels = torch.where(is_shot, 1, weights[rows]), fit[rows], data.labels[rows]

    def loss() -> Tensor:
        right, wrong, odds = terms(values(), at, labels)
        # A shot says nothing of the web's rates, and is itself wrong once in a while.
        odds = torch.where(is_shot, CONSTANTS.shot_log_odds, odds)
        right, wrong = right + logsigmoid(odds), wrong + logsigmoid(-odds)
        judged = torch.where(is_right, right, wrong)
        likelihood = counts @ torch.where(is_judged, judged, torch.logaddexp(right, wrong))
        penalty = sum(value.square().sum() for value in free.values()) / 2
        return (penalty - likelihood) / max(1, len(rows)) ** 0.5

    minimise(loss, free.values(), CONSTANTS.mixture_steps)
    with torch.no_grad():
        v = values()
        # Beyond the two peaks, the ratio of the densities only reflects their assumed shapes.
        floor = highest - softplus(v["wrong_mean"]) / 2
        between = torch.minimum(fit.clamp_min(floor), v["peak"] + v["class_peaks"][data.labels])
        right, wrong, odds = terms(v, between, data.labels)
        log_odds = right - wrong + odds + CONSTANTS.outer_slope * (fit - between)
        return Mixture(log_odds, float(v["peak"] / v["log_spread"].exp()))


def _log_right(z: Tensor, tail: Tensor) -> Tensor:
    """The right images' log density, up to a constant: Gaussian above, and exponential far below.

    `tail` is the lower side's width as a multiple of the upper side's.
    """
    bend = CONSTANTS.tail_bend
    return -torch.where(z > 0, z.square() / 2, bend**2 * ((1 + (z / tail / bend) ** 2).sqrt() - 1))
