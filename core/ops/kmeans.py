"""k-means on the device that holds the features."""

import torch
from torch import Tensor

from weakshot.core.rng import generator

ITERATIONS = 20
"""A fixed count, since a test for convergence would wait for the GPU in every iteration."""


def kmeans(x: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Cluster x [N, D] by Lloyd's algorithm, starting from random rows.

    Returns each row's cluster [N] and the centres [min(count, N), D]. A cluster that becomes empty
    keeps its last centre.
    """
    centres = x[generator(seed, "kmeans").choice(len(x), min(count, len(x)), replace=False)]
    for _ in range(ITERATIONS):
        members = (centres.square().sum(1) - 2 * x @ centres.T).argmin(1)
        one_hot = torch.nn.functional.one_hot(members, len(centres)).T.to(x)
        sizes = one_hot.sum(1, keepdim=True)
        centres = torch.where(sizes > 0, one_hot @ x / sizes.clamp_min(1), centres)
    return members, centres
