"""The two ways to hand out work, and the in-process workers that are the reference for both."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from weakshot.core.peers import Peers
from weakshot.distributed.place import Listener, Place, ignore, local_device, local_gpus
from weakshot.distributed.settings import EngineSettings

Item = TypeVar("Item")
Result = TypeVar("Result")


class Workers:
    """One worker: this process."""

    count = 1

    def check(self) -> None:
        """Refuse now, not after hours of packing, if the workers cannot be had."""

    def together(self, work: Callable[[Place], Result], listener: Listener = ignore) -> Result:
        """Run `work` on all workers at once, as ranks. Rank 0 reports, and gives the result."""
        return work(Place(Peers(device=local_device()), listener))

    def map(
        self,
        work: Callable[[Item, Place], Result],
        items: Sequence[Item],
        listener: Listener = ignore,
    ) -> list[Result]:
        """Run `work` once on each item, alone, and return the results in order.

        Items start in order, so put the largest first.
        """
        place = Place(Peers(device=local_device()), listener)
        return [work(item, place) for item in items]

    def close(self) -> None:
        """Stop whatever was started."""


IN_PROCESS = Workers()


def unheard(text: str) -> None:
    """For workers whose delays and losses nobody is told of."""


def open_workers(
    count: int,
    address: str | None,
    retries: int = EngineSettings.retries,
    say: Callable[[str], object] = unheard,
) -> Workers:
    """Nothing starts until there is work to do."""
    if count == 1 and address is None:
        return IN_PROCESS
    from weakshot.distributed.ray_workers import RayWorkers

    return RayWorkers(count, address, retries, say)


def default_workers(address: str | None) -> int:
    """One for each GPU of the cluster or, without one, of this host."""
    if address is None:
        return max(1, local_gpus())
    from weakshot.distributed import capacity, cluster

    with cluster.joined(address):
        return capacity.default_workers()
