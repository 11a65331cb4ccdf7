"""Choosing between in-process workers and Ray's. Ray is imported only if it is needed."""

from collections.abc import Callable

from weakshot.data_pipes.storage.locations import Location
from weakshot.distributed.runtime.devices import local_gpus
from weakshot.distributed.settings import EngineSettings
from weakshot.distributed.workers.base import IN_PROCESS, Workers, unheard


def open_workers(
    count: int,
    address: str | None,
    retries: int = EngineSettings.retries,
    say: Callable[[str], object] = unheard,
    logs: Location | None = None,
    *,
    gpus: bool = True,
) -> Workers:
    """Nothing starts until there is work to do. Work that needs no `gpus` leaves them alone."""
    if count == 1 and address is None:
        return IN_PROCESS
    from weakshot.distributed.workers.ray_workers import RayWorkers

    return RayWorkers(count, address, retries, say, logs, gpus=gpus)


def default_workers(address: str | None) -> int:
    """One for each GPU of the cluster or, without one, of this host."""
    if address is None:
        return max(1, local_gpus())
    from weakshot.distributed.cluster import capacity, connect

    with connect.joined(address):
        return capacity.default_workers()
