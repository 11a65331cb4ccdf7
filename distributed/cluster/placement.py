"""Finding room for a training group, and noticing when a group that had to shrink can grow."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import compress

import ray

from weakshot.distributed.cluster.capacity import Shortage
from weakshot.distributed.cluster.connect import Cluster
from weakshot.distributed.runtime import signals

SETTLE_SECONDS = 5
"""Nodes come, and other work ends, in bursts. A group is sized once a burst is over."""
_QUIET_SECONDS = 30
_POLL_SECONDS = 0.1


class Vacancies:
    """Placement groups for the workers that are wanted, one of each of these `sizes`.

    While one is pending, an autoscaler sees it as demand. Once it is placed, it holds the room.
    """

    def __init__(self, cluster: Cluster, sizes: Sequence[int]) -> None:
        self._groups = [ray.util.placement_group([cluster.bundle] * size) for size in sizes]
        self._sizes, self._placed, self._changed_at = sizes, 0, time.monotonic()

    def filled(self) -> int:
        """How many workers have room, or 0 while that number is still changing."""
        states = (ray.util.placement_group_table(group)["state"] for group in self._groups)
        placed = sum(compress(self._sizes, (state == "CREATED" for state in states)))
        if placed != self._placed:
            self._placed, self._changed_at = placed, time.monotonic()
        return placed if self._is_settled() or placed == sum(self._sizes) else 0

    def settle(self) -> int:
        """Wait until all have room or their number has stopped changing, and return it."""
        while self._sizes and not self.filled() and not self._is_settled():
            signals.check()
            time.sleep(_POLL_SECONDS)
        return self._placed

    def _is_settled(self) -> bool:
        return time.monotonic() - self._changed_at >= SETTLE_SECONDS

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
        signals.check()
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
    # All of the fewest or none come first: two jobs that each held a part would wait for ever.
    with closing(Vacancies(cluster, [fewest])) as needed:
        while not needed.filled():
            wait.endure()
            time.sleep(_POLL_SECONDS)
        with closing(Vacancies(cluster, [1] * (most - fewest))) as wanted:
            return fewest + wanted.settle()
