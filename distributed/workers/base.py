"""The two ways to hand out work, and the in-process workers that are the reference for both."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from typing import TypeVar

import torch

from weakshot.core.progress import Event, Listener, ignore
from weakshot.core.world import World
from weakshot.distributed.runtime.devices import WorkerContext, local_device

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
        *,
        overlap: bool = False,
    ) -> list[Result]:
        """Run `work` once on each item, alone, and return the results in order.

        Items start in order, so put the largest first. With `overlap`, this process keeps two under
        way, so that one computes while the other waits for storage.
        """
        if not overlap:
            return [
                work(item, WorkerContext(World(device=self.device), listener)) for item in items
            ]
        stopped, reporting = threading.Event(), threading.Lock()

        def report(event: Event) -> None:
            if stopped.is_set():  # The other item has failed, or a signal has come.
                raise CancelledError
            with reporting:
                listener(event)

        pool, worker = ThreadPoolExecutor(2), WorkerContext(report=report)
        try:
            futures = [pool.submit(work, item, worker) for item in items]
            for future in as_completed(futures):
                future.result()
            return [future.result() for future in futures]
        finally:
            stopped.set()
            pool.shutdown(cancel_futures=True)

    def close(self) -> None:
        """Stop whatever was started, and leave the GPU's memory to whoever comes next."""
        torch.cuda.empty_cache()


IN_PROCESS = Workers()
