"""`doctor`'s collective: an all-reduce in the same kind of group that training uses."""

from contextlib import closing, nullcontext

import ray
import torch
import torch.distributed as dist

from weakshot.distributed.capacity import live_nodes, slots
from weakshot.distributed.cluster import joined
from weakshot.distributed.collectives import all_reduce_seconds
from weakshot.distributed.place import Place, local_gpus
from weakshot.distributed.ray_workers import RayWorkers

VALUES = 1 << 23
"""32 MiB of float32, which is one bucket of gradients."""


def check_network(address: str | None) -> tuple[str, str]:
    """What was found, and a remedy if nothing could be tried. Raises OSError if it failed."""
    with joined(address) if address else nullcontext():
        count = _free_ranks() if address else local_gpus()
        if count < 2:
            return (
                "not tried: there is no room for two workers",
                "Ask again when the nodes are idle.",
            )
        with closing(
            RayWorkers(count, address, 0, gpus=not address or slots("GPU") > 0)
        ) as workers:
            return workers.together(_measure), ""


def _free_ranks() -> int:
    """One for each idle GPU or, without any, for each node."""
    free = ray.available_resources()
    if slots("GPU"):
        return int(free.get("GPU", 0))
    nodes = sum("CPU" in node["Resources"] for node in live_nodes())
    return nodes if free.get("CPU", 0) == slots("CPU") else 0


def _measure(place: Place) -> str:
    peers = place.peers
    peers.any(True)  # This tries the gloo group that runs beside NCCL.
    first_on_its_node = float(ray.train.get_context().get_local_rank() == 0)
    nodes = peers.sum(torch.tensor(first_on_its_node, device=peers.device)).item()
    seconds = min(all_reduce_seconds(peers, VALUES) for _ in range(3))
    return (
        f"{dist.get_backend()} summed {4 * VALUES >> 20} MiB over {peers.count} workers on "
        f"{nodes:.0f} nodes in {1e3 * seconds:,.0f} ms"
    )
