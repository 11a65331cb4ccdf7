"""Packing on the workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from weakshot.core.progress import Event, Listener
from weakshot.data_pipes.crew import Crew, Item
from weakshot.distributed.runtime.context import WorkerContext
from weakshot.distributed.workers.base import IN_PROCESS, Workers

_REPORTED_AT_ONCE = 256


@dataclass(frozen=True)
class _WorkerCrew(Crew):
    workers: Workers = IN_PROCESS

    def spread(self, work: Callable[[Item, Crew], None], items: Sequence[Item]) -> None:
        # One item is not worth starting Ray.
        if self.workers is self.workers.in_process or len(items) < 2:
            super().spread(work, items)
        else:
            task = partial(_on_worker, work)
            self.workers.map(task, items, lambda event: self.advance(event.images, event.earlier))


def crew_of(workers: Workers, listener: Listener) -> Crew:
    return _WorkerCrew(
        lambda done, earlier: listener(Event(done, earlier=earlier)), workers=workers
    )


def _on_worker(work: Callable[[Any, Crew], None], item: Any, worker: WorkerContext) -> None:
    unreported = 0

    def advance(done: int, earlier: bool) -> None:
        nonlocal unreported
        unreported += done
        if unreported >= _REPORTED_AT_ONCE:
            worker.report(Event(unreported))
            unreported = 0

    work(item, Crew(advance, torch.get_num_threads()))
    worker.report(Event(unreported))
