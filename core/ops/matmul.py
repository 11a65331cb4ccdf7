"""A linear layer whose float32 CPU products go to oneDNN where the CPU has AVX-512.

PyTorch sends them to MKL, which runs at less than half of oneDNN's speed on AMD processors
that have it. With AVX2 alone, MKL is up to 30% faster.
"""

from typing import Any

import torch
from torch import Tensor, nn

BOTH_LIBRARIES = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
_ONEDNN = BOTH_LIBRARIES and torch.backends.cpu.get_cpu_capability() == "AVX512"
_MIN_ONEDNN_PRODUCTS = 1 << 22
"""A smaller product takes less time than oneDNN's call, which is over 0.1 ms."""


def linear(x: Tensor, weight: Tensor, *, in_bfloat16: bool = False) -> Tensor:
    """Compute x @ weightᵀ: [M, D], [H, D] -> [M, H].

    With `in_bfloat16` the product is taken in bfloat16, and cast back to x's dtype.
    """
    if in_bfloat16:
        return nn.functional.linear(x.bfloat16(), weight.bfloat16()).to(x.dtype)
    # An exported graph must hold standard operators only, not oneDNN's private one.
    if torch.compiler.is_exporting():
        return nn.functional.linear(x, weight)
    suits = x.device.type == "cpu" and x.dtype == weight.dtype == torch.float32
    is_large = x.numel() * len(weight) >= _MIN_ONEDNN_PRODUCTS
    if _ONEDNN and suits and is_large and not torch.is_autocast_enabled("cpu"):
        return _Linear.apply(x, weight)
    return nn.functional.linear(x, weight)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    # oneDNN takes a weight that is dense in either order.
    dense = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, dense, None, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        for_x, for_weight = ctx.needs_input_grad
        return (
            _product(grad, weight.T) if for_x else None,
            _product(grad.T, x.T) if for_weight else None,
        )
