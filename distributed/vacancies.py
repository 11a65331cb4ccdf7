"""Finding room for a training group, and noticing when a group that had to shrink can grow."""

import time
from collections.abc import Callable
from contextlib import closing

import ray

from weakshot.distributed import stopping
from weakshot.distributed.capacity import Shortage
from weakshot.distributed.cluster import Cluster

SETTLE_SECONDS = 5
"""Nodes come, and other work ends, in bursts. A group is sized once a burst is over."""
_QUIET_SECONDS = 30


class Vacancies:
    """A placement group for each worker that is wanted.

    While one is pending, an autoscaler sees it as demand. Once it is placed, it holds the room.
    """

    def __init__(self, cluster: Cluster, count: int) -> None:
        self._groups = [ray.util.placement_group([cluster.bundle]) for _ in range(count)]
        self._placed, self._changed_at = 0, time.monotonic()

    def filled(self) -> int:
        """How many have room, or 0 while that number is still changing."""
        states = [ray.util.placement_group_table(group)["state"] for group in self._groups]
        if (placed := states.count("CREATED")) != self._placed:
            self._placed, self._changed_at = placed, time.monotonic()
        settled = time.monotonic() - self._changed_at >= SETTLE_SECONDS
        return placed if settled or placed == len(states) else 0

    def close(self) -> None:
        while self._groups:
            ray.util.remove_placement_group(self._groups.pop())


class Wait:
    """A wait for `fewest` workers: explained if it lasts, and ended if no node could serve it."""

    def __init__(self, cluster: Cluster, fewest: int, say: Callable[[str], object]) -> None:
        self._cluster, self._fewest, self._say = cluster, fewest, say
        self._shortage = Shortage()
        self._explain_at: float | None = time.monotonic() + _QUIET_SECONDS

    def endure(self) -> None:
        stopping.check()
        wanted = f"room for {self._fewest} worker{'s' * (self._fewest > 1)}"
        if self._cluster.capacity() >= self._fewest:
            self._shortage = Shortage()
        self._shortage.endure(wanted)
        if self._explain_at and time.monotonic() > self._explain_at:
            self._say(f"Waiting for the cluster to have {wanted}.")
            self._explain_at = None


def find_room(cluster: Cluster, fewest: int, most: int, say: Callable[[str], object]) -> int:
    """How many workers can start now. It waits until that is at least `fewest`."""
    wait = Wait(cluster, fewest, say)
    with closing(Vacancies(cluster, most)) as vacancies:
        while (count := vacancies.filled()) < fewest:
            wait.endure()
            time.sleep(0.2)
    return count
