"""The two ways to hand out work, and the in-process workers that are the reference for both."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from weakshot.core.progress import Listener, ignore
from weakshot.core.world import World
from weakshot.distributed.runtime.context import WorkerContext
from weakshot.distributed.runtime.devices import local_device

Item = TypeVar("Item")
Result = TypeVar("Result")


LOGS = "logs"
"""The folder of a run that gets the logs of workers that failed."""


class Workers:
    """One worker: this process."""

    count = 1

    def __init__(self, device: torch.device | None = None) -> None:
        """Without a `device`, it uses this host's GPU if there is one."""
        self._device = device

    @property
    def device(self) -> torch.device:
        """What this process itself may compute on."""
        return self._device or local_device()

    @property
    def in_process(self) -> "Workers":
        """For work that would be done sooner than it could be handed out."""
        return self

    def check(self) -> None:
        """Refuse now, not after hours of packing, if the workers cannot be had."""

    def together(
        self, work: Callable[[WorkerContext], Result], listener: Listener = ignore
    ) -> Result:
        """Run `work` on all workers at once, as ranks. Rank 0 reports, and gives the result."""
        return work(WorkerContext(World(device=self.device), listener))

    def alone(self, work: Callable[[WorkerContext], Result], listener: Listener = ignore) -> Result:
        """As `together`, for work that gains from a GPU but not from a second worker."""
        return self.together(work, listener)

    def map(
        self,
        work: Callable[[Item, WorkerContext], Result],
        items: Sequence[Item],
        listener: Listener = ignore,
    ) -> list[Result]:
        """Run `work` once on each item, alone, and return the results in order.

        Items start in order, so put the largest first.
        """
        worker = WorkerContext(World(device=self.device), listener)
        return [work(item, worker) for item in items]

    def close(self) -> None:
        """Stop whatever was started, and leave the GPU's memory to whoever comes next."""
        torch.cuda.empty_cache()


IN_PROCESS = Workers()


def unheard(text: str) -> None:
    """For workers whose delays and losses nobody is told of."""
