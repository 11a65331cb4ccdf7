"""Joining the ranks' process group, with time limits, and proving that it works."""

import os
import secrets
import socket
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import psutil
import ray
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero

from weakshot.core.errors import UsageError
from weakshot.core.world import World

TIMEOUT_VARIABLE = "WEAKSHOT_COLLECTIVE_TIMEOUT"
DEFAULT_TIMEOUT_SECONDS = 600
"""The other ranks wait in a collective while one compiles a network or uploads a checkpoint."""
JOIN_SECONDS = 120
"""The limit on the first all-reduce, once all ranks are up. NCCL takes about 30 s for 64."""


def collective_timeout() -> int:
    """Return the time limit on a collective, in seconds.

    It suits a cluster and not a run, so it comes from the environment and is not a setting.
    """
    text = os.environ.get(TIMEOUT_VARIABLE, "").strip() or str(DEFAULT_TIMEOUT_SECONDS)
    if not (text.isdecimal() and int(text)):
        raise UsageError(f"{TIMEOUT_VARIABLE} must be a whole number of seconds, not {text!r}.")
    return int(text)


def join(world: World, scratch: Path | None, seconds: int) -> World:
    """Start NCCL or gloo, and test it with an all-reduce. Every rank calls this.

    Args:
        world: This rank, the group's size and the device.
        scratch: A folder that all ranks share, for a rendezvous by file. None uses TCP.
        seconds: The time limit on every collective.

    Returns:
        `world`, which on GPUs has gained a gloo group for CPU tensors.
    """
    on_gpu, timeout = world.device.type == "cuda", timedelta(seconds=seconds)
    os.environ.setdefault("NCCL_DEBUG", "WARN")  # Or its errors give a category, but no cause.
    # gloo would use the host name's address, which Debian maps to loopback.
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == ray.util.get_node_ip_address() for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    rendezvous = broadcast_from_rank_zero(_rendezvous(scratch) if world.rank == 0 else None)
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, rendezvous, timeout, world.size, world.rank)
    if on_gpu:
        world = replace(world, cpu_group=dist.new_group(backend="gloo", timeout=timeout))
    all_reduce_seconds(world, 1)  # NCCL connects only now, and a failure must not wait for a step.
    return world


def all_reduce_seconds(world: World, values: int) -> float:
    """Sum `values` float32 numbers over the ranks, check the result, and return the time."""
    tensor, began = torch.full((values,), world.rank + 1.0, device=world.device), time.monotonic()
    dist.all_reduce(tensor)
    if not bool((tensor == world.size * (world.size + 1) / 2).all()):
        raise dist.DistBackendError("an all-reduce gave a wrong sum")
    return time.monotonic() - began


def _rendezvous(scratch: Path | None) -> str:
    if scratch is not None:
        return (scratch / f"rendezvous-{secrets.token_hex(4)}").as_uri()
    host = ray.util.get_node_ip_address()
    with socket.create_server((host, 0)) as probe:
        return f"tcp://{host}:{probe.getsockname()[1]}"
