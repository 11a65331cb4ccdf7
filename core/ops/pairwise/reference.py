"""The literal form that the fast kernels are tested and timed against."""

from torch import Tensor


def pair_logits(a: Tensor, b: Tensor, w: Tensor) -> Tensor:
    return (a[:, None] + b[None]).relu() @ w
