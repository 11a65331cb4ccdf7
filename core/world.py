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
    hosts: Any = field(default=None, compare=False)
    """The process group for tensors on the CPU, where that is not the default one."""

    def share(self, total: int) -> slice:
        """This rank's run of `total` items. Lengths differ by at most one."""
        return slice(total * self.rank // self.size, total * (self.rank + 1) // self.size)

    def sum(self, value: Tensor) -> Tensor:
        """The sum over ranks, on every rank. Differentiable."""
        return value if self.size == 1 else _Sum.apply(value)

    def any(self, *flags: bool) -> list[bool]:
        """Whether any rank has raised each flag. No host waits for its device."""
        if self.size == 1:
            return list(flags)
        dist.all_reduce(counts := torch.tensor(flags, dtype=torch.int32), group=self.hosts)
        return counts.bool().tolist()

    def gather(self, rows: Tensor, total: int) -> Tensor:
        """Every rank's share of `total` rows, in order: [m, D] -> [total, D]. Differentiable."""
        if self.size == 1:
            return rows
        local = self.share(total)
        # A sum of zero-padded shares, unlike all_gather, takes shares of unequal length.
        return self.sum(torch.nn.functional.pad(rows, (0, 0, local.start, total - local.stop)))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        total = value.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _Sum.apply(grad)
