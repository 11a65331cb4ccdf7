"""A Ray Train worker group that stays up and takes one piece of work after another.

Starting a group costs far more than a small stage, so a run's stages share one. Ray Train's own
processes import this module, which is why torch is imported only inside the workers.
"""

import os
import secrets
import socket
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import ray
from ray import cloudpickle
from ray.train import RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from weakshot.distributed import stopping
from weakshot.distributed.cluster import Cluster


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs.


class _BackendConfig(BackendConfig):
    """No process group. TorchTrainer's would listen on every interface and query DNS."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class Host:
    """The actor that owns the group, which ends with it.

    A task would not do: cancelling one just as it ends fails a check in Ray, and kills the caller.
    """

    def run(self, count: int, cluster: Cluster, mailbox: Any) -> None:
        """Keep `count` workers serving the mailbox until it says to stop."""
        with tempfile.TemporaryDirectory(dir=cluster.scratch) as storage:
            DataParallelTrainer(
                lambda: _serve(cluster, mailbox),
                backend_config=_BackendConfig(),
                scaling_config=ScalingConfig(
                    num_workers=count,
                    use_gpu=cluster.gpu,
                    resources_per_worker={"CPU": cluster.threads},
                ),
                # Ray Train stores nothing of ours: checkpoints go to the run's store.
                run_config=RunConfig(name="workers", storage_path=storage),
            ).fit()


def _serve(cluster: Cluster, mailbox: Any) -> None:
    import torch
    import torch.distributed as dist
    from ray.train.torch import get_device

    from weakshot.core.peers import Peers

    context = ray.train.get_context()
    peers = Peers(context.get_world_rank(), context.get_world_size(), get_device())
    torch.set_num_threads(cluster.threads)
    if cluster.gpu:
        torch.cuda.set_device(peers.device)
    os.environ.update(
        RANK=str(peers.rank),
        WORLD_SIZE=str(peers.count),
        LOCAL_RANK=str(peers.device.index if cluster.gpu else context.get_local_rank()),
        DS_ACCELERATOR=peers.device.type,
    )
    # gloo would use the host name's address, which Debian maps to loopback.
    for name, addresses in psutil.net_if_addrs().items():
        if any(own.address == ray.util.get_node_ip_address() for own in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    rendezvous = broadcast_from_rank_zero(_rendezvous(cluster.scratch) if peers.rank == 0 else None)
    backend = "nccl" if cluster.gpu else "gloo"
    dist.init_process_group(backend, rendezvous, rank=peers.rank, world_size=peers.count)
    if cluster.gpu:
        peers = replace(peers, hosts=dist.new_group(backend="gloo"))
    halted = mailbox.halted.remote().future()
    halted.add_done_callback(lambda _: stopping.asked.set())
    number = 0
    while True:
        number, work = ray.get(mailbox.work_after.remote(number))
        if not work:
            break
        cloudpickle.loads(work)(peers)
    dist.destroy_process_group()


def _rendezvous(scratch: Path | None) -> str:
    if scratch is not None:
        return (scratch / f"rendezvous-{secrets.token_hex(4)}").as_uri()
    host = ray.util.get_node_ip_address()
    with socket.create_server((host, 0)) as probe:
        return f"tcp://{host}:{probe.getsockname()[1]}"
