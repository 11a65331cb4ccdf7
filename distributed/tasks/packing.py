"""Packing and indexing as tasks. Each writes one file, so an interrupted pass resumes."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from weakshot.core.progress import Event, Listener, ignore
from weakshot.data_pipes.packing.pack import PackPlan
from weakshot.data_pipes.threads import DecodeThreads
from weakshot.distributed.runtime.devices import WorkerContext
from weakshot.distributed.workers.base import IN_PROCESS, Workers

_REPORTED_AT_ONCE = 32
"""On Ray, each event is a call to an actor, which costs as much as packing an image."""

FileTask = Callable[[Any, DecodeThreads, Listener], None]
"""Takes an item, the process's decoding threads and a listener, and writes its result to files."""


def write_pack(plan: PackPlan, workers: Workers = IN_PROCESS, listener: Listener = ignore) -> None:
    """Write the shards that the pack's folder lacks, and then its manifest."""
    left = plan.writer.start(plan.shards)
    listener(Event(sum(map(len, plan.shards)) - sum(len(rows) for _, rows in left), earlier=True))
    map_files(workers, plan.writer.write_shard, left, listener)
    plan.writer.publish(len(plan.shards), list(plan.skipped))


def map_files(workers: Workers, task: FileTask, items: Sequence[Any], listener: Listener) -> None:
    """`Workers.map` for tasks that decode in threads and then wait for a disk or an upload."""
    workers = workers if len(items) > 1 else workers.in_process  # One is not worth starting Ray.
    workers.map(partial(_run, task), items, listener, overlap=True)


_threads_of_this_process = cache(DecodeThreads)


def _run(task: FileTask, item: Any, worker: WorkerContext) -> None:
    unreported = 0

    def report(event: Event) -> None:
        nonlocal unreported
        unreported += event.images
        if unreported >= _REPORTED_AT_ONCE:
            worker.report(Event(unreported))
            unreported = 0

    task(item, _threads_of_this_process(worker.cores), report)
    worker.report(Event(unreported))
