"""The literal form that the fast kernels are tested and timed against."""

from torch import Tensor


def pair_logits(a: Tensor, b: Tensor, w: Tensor) -> Tensor:
    """Map a [M, H], b [N, H] and w [H] to [M, N], through the whole [M, N, H] tensor."""
    return (a[:, None] + b[None]).relu() @ w
