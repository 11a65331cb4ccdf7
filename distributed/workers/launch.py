"""Choosing between in-process workers and Ray's. Ray is imported only if it is needed."""

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.locations import Location
from weakshot.distributed.runtime.devices import local_gpus
from weakshot.distributed.settings import EngineSettings
from weakshot.distributed.workers.base import IN_PROCESS, Workers


def open_workers(
    count: int,
    address: str | None,
    retries: int = EngineSettings.retries,
    logs: Location | None = None,
    *,
    gpus: bool = True,
) -> Workers:
    """Nothing starts until there is work to do. Work that needs no `gpus` leaves them alone."""
    if count == 1 and address is None:
        return IN_PROCESS
    from weakshot.distributed.workers.ray_workers import RayWorkers

    return RayWorkers(count, address, retries, logs, gpus=gpus)


def default_workers(address: str | None) -> int:
    """One for each GPU of the cluster or, without one, of this host."""
    if address is None:
        return max(1, local_gpus())
    from weakshot.distributed.cluster import capacity, connect

    with connect.joined(address):
        return capacity.default_workers()


def task_workers(count: int | None, address: str | None) -> Workers:
    """For a command that only spreads tasks, and so needs neither DeepSpeed nor GPUs."""
    if count is not None and count < 1:
        raise UsageError(f"--workers must be at least 1, not {count}.")
    count = count or (default_workers(address) if address else 1)
    return open_workers(count, address, gpus=False)
