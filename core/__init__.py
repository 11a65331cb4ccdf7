"""Maths on tensors. `pair_logits` is public; every module here is private."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from weakshot.core.ops.pairwise.op import pair_logits

__version__ = "0.1.0"
__all__ = ["pair_logits"]


def __getattr__(name: str) -> Any:
    # Lazy, so that reading settings or printing help does not import torch.
    if name == "pair_logits":
        from weakshot.core.ops.pairwise.op import pair_logits

        return pair_logits
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
