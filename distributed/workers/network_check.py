"""`doctor`'s collective: an all-reduce in the same kind of group that training uses."""

from contextlib import closing, nullcontext

import ray
import torch
import torch.distributed as dist

from weakshot.distributed.cluster.capacity import live_nodes, slots
from weakshot.distributed.cluster.connect import Cluster, joined
from weakshot.distributed.cluster.placement import Reservations
from weakshot.distributed.runtime.devices import WorkerContext, local_gpus
from weakshot.distributed.workers.collectives import all_reduce_seconds
from weakshot.distributed.workers.ray_workers import RayWorkers

VALUES = 1 << 23
"""32 MiB of float32, which is one bucket of gradients."""


def check_network(address: str | None) -> tuple[str, str]:
    """Time an all-reduce over the idle workers of a cluster or, with no address, this host.

    Returns a line that says what was found, and a remedy that is empty unless there was no room to
    try. Raises `WorkerLost` if the all-reduce failed.
    """
    with joined(address) if address else nullcontext():
        cluster, count = _idle_share() if address else (None, local_gpus())
        if cluster and count > 1:  # Take what is idle now, rather than wait for other jobs.
            with closing(Reservations(cluster, [1] * count)) as room:
                count = room.wait_until_stable()
        if count > 1:
            with closing(RayWorkers(count, address, 0, cluster=cluster)) as workers:
                return workers.together(_measure), ""
    return "not tried: there is no room for two workers", "Ask again when two nodes are idle."


def _idle_share() -> tuple[Cluster, int]:
    """A rank for each idle GPU or, without any GPUs, one that fills each node."""
    free = ray.available_resources()
    if slots("GPU"):
        return Cluster(1, True, None), int(min(free.get("GPU", 0), free.get("CPU", 0)))
    cores = [int(node["Resources"]["CPU"]) for node in live_nodes() if "CPU" in node["Resources"]]
    return Cluster(min(cores, default=1), False, None), len(cores)


def _measure(worker: WorkerContext) -> str:
    world = worker.world
    world.any(True)  # This tries the gloo group that runs beside NCCL.
    first_on_its_node = float(ray.train.get_context().get_local_rank() == 0)
    nodes = world.sum(torch.tensor(first_on_its_node, device=world.device)).item()
    seconds = min(all_reduce_seconds(world, VALUES) for _ in range(3))
    return (
        f"{dist.get_backend()} summed {4 * VALUES >> 20} MiB over {world.size} workers on "
        f"{nodes:.0f} nodes in {1e3 * seconds:,.0f} ms"
    )
