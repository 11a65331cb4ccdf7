"""Threads: how many cores this process may use, and mapping work over them ahead of its consumer.

Under a CPU quota, as in Docker and Kubernetes, libraries still count all of the host's cores. Their
threads then use up each period's allowance early, and the kernel stalls them all for the rest.
"""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

_MEMBERSHIP, _HIERARCHY = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
In = TypeVar("In")
Out = TypeVar("Out")


def available_cores() -> int:
    """Return the cores that this process may use, given its affinity and any cgroup quota."""
    return min([_scheduled_cores(), *(math.ceil(quota) for quota in _quotas())])


def limit_thread_pools() -> None:
    """Size the pools of torch, NumPy and pyarrow to a quota. Call it before importing those."""
    if (cores := available_cores()) < _scheduled_cores():
        os.environ.setdefault("OMP_NUM_THREADS", str(cores))


def _scheduled_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _quotas() -> Iterator[float]:
    """In cores, of this process's cgroup and of each one above it, since they all apply."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # cgroup v2
            root, files = _HIERARCHY, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = _HIERARCHY / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may see its own group at the root, under a name that exists only outside.
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError):
                quota, period = " ".join(
                    (root / folder / file).read_text() for file in files
                ).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)


def prefetch_map(
    function: Callable[[In], Out], items: Iterable[In], *, threads: int, depth: int
) -> Generator[Out, None, None]:
    """Map `function` over `items` in a thread pool, yielding the results in order.

    It runs up to `depth` items ahead of the consumer. Close the generator to stop early.
    """
    pending: deque[Future[Out]] = deque()
    pool = ThreadPoolExecutor(threads, thread_name_prefix="weakshot")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class DecodeThreads:
    """A process's budget of decoding threads, which one shard uses at a time.

    `count` defaults to all available cores.
    """

    def __init__(self, count: int | None = None) -> None:
        self._count, self._in_use = count or available_cores(), threading.Lock()

    def map(
        self, function: Callable[[In], Out], items: Iterable[In], *, at_least: int = 1
    ) -> Generator[Out, None, None]:
        """Map `function` over `items` in order, once any earlier map has ended.

        The generator holds a lock, so exhaust it or close it. `at_least` raises the number of
        threads, for work that mostly waits for a network.
        """
        threads = max(self._count, at_least)
        with self._in_use:  # A second shard starts decoding when the first is only being saved.
            yield from prefetch_map(function, items, threads=threads, depth=4 * threads)
