"""Maths on tensors, with no I/O beyond fetching pretrained weights.

`pair_logits` is public; every module here is private. From the top layer down:

- `scoring`: features in, a score for each image out.
- `objectives`: the losses, and what one training step optimises.
- `models`: backbones, classifier heads and SimNet.
- `ops`: kernels and numerical routines.
- `settings`: the user's settings for all of these.
- `errors`, `progress`, `rng` and `world`: usage errors, progress events, seeded random streams and
  the process group, which every layer uses.
"""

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
