"""A view of `Membership`: how much an image looks like the core of its class.

The core is found by turns. Its mean picks out the rows that fit it, and they give the next mean. So
outliers drop out of it even where there are too few classes for their labels to betray them.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.evidence.gates import TINY
from weakshot.core.scoring.auto.rows import Rows


def typicality(
    rows: Rows, labels: Tensor, weights: Tensor, classes: int, by_name: Tensor | None = None
) -> Tensor:
    """Return each row's cosine [N] to the core of its class, to which it does not itself count.

    Args:
        rows: Centred unit features.
        labels: Each row's class, [N].
        weights: How much each row may count towards a core, [N].
        classes: The number of classes.
        by_name: Each row's fit to its class's name [N], or NaN. It decides where the search for the
            core starts, which matters if most of a class's images show something else.
    """
    core, named = weights, []
    if by_name is not None and (known := by_name[by_name.isfinite()]).numel() > 1:
        standard = (by_name - known.mean()) / known.std().clamp_min(TINY)
        core, named = weights * (2 * standard).sigmoid().nan_to_num(0.5), [by_name]
    for _ in range(CONSTANTS.core_steps):
        (sums,) = rows.total(partial(_sums, classes), labels, core)
        (cosines,) = rows.gather(partial(_cosines, sums.float()), labels, core)
        views = torch.stack([cosines, *named], 1)
        usual = core @ views.nan_to_num() / (core @ views.isfinite().float()).clamp_min(TINY)
        fit = (views / usual.clamp_min(TINY)).nanmean(1)
        core = weights * (CONSTANTS.core_slope * (fit - CONSTANTS.core_fit)).sigmoid()
    return cosines


def _sums(classes: int, features: Tensor, labels: Tensor, weights: Tensor) -> list[Tensor]:
    sums = features.new_zeros(classes, features.shape[1], dtype=torch.float64)
    return [sums.index_add_(0, labels, (features * weights[:, None]).double())]


def _cosines(sums: Tensor, features: Tensor, labels: Tensor, weights: Tensor) -> list[Tensor]:
    others = sums.to(features)[labels] - features * weights[:, None]
    return [(features * normalize(others, eps=TINY)).sum(1)]
