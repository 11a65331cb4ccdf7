"""Finding room for a training group, and noticing when a group that had to shrink can grow."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from itertools import compress

import ray

from weakshot.distributed.cluster.capacity import Shortage
from weakshot.distributed.cluster.connect import Cluster
from weakshot.distributed.runtime import signals

logger = logging.getLogger(__name__)


STABLE_SECONDS = 5
"""Nodes come, and other work ends, in bursts. A group is sized once a burst is over."""
_QUIET_SECONDS = 30  # A shorter wait is not worth a message to the user.
_POLL_SECONDS = 0.1


class Reservations:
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
        return placed if self._is_stable() or placed == sum(self._sizes) else 0

    def wait_until_stable(self) -> int:
        """Wait until all have room or their number has stopped changing, and return it."""
        while self._sizes and not self.filled() and not self._is_stable():
            signals.check()
            time.sleep(_POLL_SECONDS)
        return self._placed

    def _is_stable(self) -> bool:
        return time.monotonic() - self._changed_at >= STABLE_SECONDS

    def close(self) -> None:
        """Release the room, and withdraw any demand that is still pending."""
        while self._groups:
            ray.util.remove_placement_group(self._groups.pop())


class Wait:
    """A wait for `min_workers`: explained if it lasts, and ended if no node could serve it."""

    def __init__(self, cluster: Cluster, min_workers: int) -> None:
        self._cluster, self._min_workers = cluster, min_workers
        self._shortage = Shortage()
        self._explain_at: float | None = time.monotonic() + _QUIET_SECONDS

    def check(self) -> None:
        """Call this on each poll. It raises on a signal, or after too long a shortage of nodes."""
        signals.check()
        wanted = f"room for {self._min_workers} worker{'s' * (self._min_workers > 1)}"
        # The nodes exist and are only busy, so the time limit starts again.
        if self._cluster.capacity() >= self._min_workers:
            self._shortage = Shortage()
        self._shortage.check(wanted)
        if self._explain_at and time.monotonic() > self._explain_at:
            logger.warning(f"Waiting for the cluster to have {wanted}.")
            self._explain_at = None


def find_room(cluster: Cluster, min_workers: int, maximum: int) -> int:
    """Wait for room for `min_workers`, and return how many can start now, up to `maximum`.

    The room is released on return, so that the caller's group can take it.
    """
    wait = Wait(cluster, min_workers)
    # The minimum is reserved all or nothing: two jobs that each held a part would wait for ever.
    with closing(Reservations(cluster, [min_workers])) as needed:
        while not needed.filled():
            wait.check()
            time.sleep(_POLL_SECONDS)
        with closing(Reservations(cluster, [1] * (maximum - min_workers))) as wanted:
            return min_workers + wanted.wait_until_stable()
