"""One rank's view of the process group that shares its batches."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class World:
    """A rank among `size` processes. The default, a lone process, never communicates."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    cpu_group: Any = field(default=None, compare=False)
    """A gloo group for CPU tensors when the default group is NCCL. None means the default."""

    def share(self, total: int) -> slice:
        """Return this rank's contiguous slice of `total` items.

        Slices differ in length by at most one.
        """
        return slice(total * self.rank // self.size, total * (self.rank + 1) // self.size)

    def sum(self, value: Tensor) -> Tensor:
        """All-reduce `value` by summing, into a new tensor if there are other ranks.

        It is differentiable, and every rank must call it.
        """
        return value if self.size == 1 else _Sum.apply(value)

    def any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether it is true on any rank.

        Every rank must call this, so it is also a barrier. It reduces CPU tensors, and so never
        waits for queued GPU work.
        """
        if self.size == 1:
            return list(flags)
        dist.all_reduce(counts := torch.tensor(flags, dtype=torch.int32), group=self.cpu_group)
        return counts.bool().tolist()

    def gather(self, rows: Tensor, total: int) -> Tensor:
        """Concatenate every rank's `share` of `total` rows, in rank order: [m, D] -> [total, D].

        It is differentiable, and every rank must call it.
        """
        if self.size == 1:
            return rows
        local = self.share(total)
        # A sum of zero-padded shares, unlike all_gather, takes shares of unequal length.
        return self.sum(torch.nn.functional.pad(rows, (0, 0, local.start, total - local.stop)))


class _Sum(torch.autograd.Function):
    """An all-reduce whose backward pass sums too, since every rank's loss reads the result."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        total = value.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _Sum.apply(grad)
