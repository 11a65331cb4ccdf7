"""A linear layer whose product is taken in integers, with a scale for each row of either side.

Both sides' channels are first mixed by one rotation. That leaves the product as it is, and spreads
outlying channels over the others, so no data is needed to calibrate the scales.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from weakshot.core.ops.int8 import kernels

WEIGHT_LEVELS = 63
"""Without VNNI, pairs of products are summed in 16 bits, which 2 × 255 × 63 still fits. All
processors use this one range, so all compute the same sums."""
_VNNI = torch.cpu._is_vnni_supported()
_ZERO = 0 if _VNNI else 128
"""`_int_mm` has the least overhead, but is fast only with VNNI. oneDNN's other operator takes
unsigned inputs."""


class Quantised(NamedTuple):
    """Mixed and rounded rows [M, K] as bytes, and the size of a level in each [M]."""

    levels: np.ndarray
    steps: np.ndarray

    @classmethod
    def empty(cls, rows: int, width: int) -> "Quantised":
        return cls(np.empty((rows, width), np.uint8), np.empty(rows, np.float32))

    @classmethod
    def of(cls, x: Tensor) -> "Quantised":
        """Quantise float32 rows [M, K] of an even width. It may overwrite them."""
        out = cls.empty(*x.shape)
        kernels.quantise(x.contiguous().numpy(), _ZERO, *out)
        return out

    @classmethod
    def normed(cls, x: Tensor, norm: nn.LayerNorm) -> "Quantised":
        """Quantise `norm(x)`."""
        out, gain, shift = cls.empty(*x.shape), norm.weight.detach(), norm.bias.detach()
        kernels.norm_and_quantise(x.numpy(), gain.numpy(), shift.numpy(), norm.eps, _ZERO, *out)
        return out


class Int8Linear:
    """x @ weightᵀ + bias for quantised x [M, K], given float32 `weight` [N, K] and `bias` [N]."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        mixed = weight.detach().clone(memory_format=torch.contiguous_format)
        kernels.mix_rows(mixed.numpy())
        steps = mixed.abs().amax(1).clamp_min(torch.finfo().tiny) / WEIGHT_LEVELS
        levels = mixed.div_(steps[:, None]).round_().to(torch.int8)
        self._weight = levels.T if _VNNI else torch.ops.onednn.qlinear_prepack(levels, None)
        self._steps = (steps / 2**kernels.MIXING_PASSES).numpy()
        self._bias = bias.detach().numpy()
        self._unscaled = torch.ones(len(bias)), torch.zeros(len(bias), dtype=torch.long)

    def __call__(self, x: Quantised) -> Tensor:
        sums = self._sums(x)
        out = torch.empty(sums.shape)
        kernels.rescale(sums, x.steps, self._steps, self._bias, False, out.numpy())
        return out

    def add_to(self, total: Tensor, x: Quantised) -> None:
        """Add the layer's output to the contiguous `total` [M, N] in place."""
        kernels.rescale(self._sums(x), x.steps, self._steps, self._bias, True, total.numpy())

    def gelu(self, x: Quantised) -> Quantised:
        """Return the GELU of the layer's output, ready for the next layer."""
        sums = self._sums(x)
        out = Quantised.empty(*sums.shape)
        kernels.gelu_and_quantise(sums, x.steps, self._steps, self._bias, _ZERO, *out)
        return out

    def _sums(self, x: Quantised) -> np.ndarray:
        levels = torch.from_numpy(x.levels)
        if _VNNI:
            return torch._int_mm(levels.view(torch.int8), self._weight).numpy()
        # Unscaled floats, and no activation.
        output: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")
        return torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, _ZERO, self._weight, *self._unscaled, None, *output
        ).numpy()
