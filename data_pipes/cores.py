"""How many cores this process may use, by its affinity and by any cgroup's CPU quota.

Under a quota, as in Docker and Kubernetes, libraries still count all of the host's cores. Their
threads then use up each period's allowance early, and the kernel stalls them all for the rest.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP, _HIERARCHY = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def available_cores() -> int:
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
                quota, period = " ".join((root / folder / own).read_text() for own in files).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)
