"""Kernel ridge regression from one network's features to another's."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from weakshot.core.ops.matmul import linear
from weakshot.core.ops.tiles import row_tiles

SHARPNESS = 3.0
"""Per unit of cosine. Unrelated images then weigh a twentieth of identical ones."""
RIDGE = 0.1
"""Small, since the targets are exact and only the kernel is approximate."""


class KernelRidge(NamedTuple):
    """Predicts unit targets from features, by their likeness to a sample with known targets."""

    centre: Tensor
    sample: Tensor
    """[n, D], centred and of unit length."""
    mean: Tensor
    coefficients: Tensor
    """[E, n]."""

    @classmethod
    def fit(cls, features: Tensor, targets: Tensor) -> "KernelRidge":
        """Fit on features [n, D] and their targets [n, E], in O(n²) memory."""
        centre, targets = features.mean(0), normalize(targets)
        sample, mean = normalize(features - centre), targets.mean(0)
        kernel = _kernel(sample, sample)
        kernel.diagonal().add_(RIDGE)
        solved = torch.cholesky_solve(targets - mean, torch.linalg.cholesky(kernel))
        return cls(centre, sample, mean, solved.T.contiguous())

    def __call__(self, features: Tensor) -> Tensor:
        """Map features [m, D] to unit predictions [m, E]."""
        unit = normalize(features - self.centre)
        parts = [
            linear(_kernel(unit[tile], self.sample), self.coefficients)
            for tile in row_tiles(len(unit), len(self.sample), unit.device)
        ]
        return normalize(torch.cat(parts) + self.mean)


def _kernel(left: Tensor, right: Tensor) -> Tensor:
    return linear(left, right).sub_(1).mul_(SHARPNESS).exp_()
