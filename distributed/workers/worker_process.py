"""The workers' side of `RayWorkers`: doing the work, and writing back to the mailbox."""

import os
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray import cloudpickle

from weakshot.core.errors import UsageError
from weakshot.core.progress import Event, ignore
from weakshot.core.world import Peers
from weakshot.data_pipes.storage.locks import Lease, writing_under
from weakshot.distributed.cluster.connect import Cluster
from weakshot.distributed.runtime import signals
from weakshot.distributed.runtime.context import Place
from weakshot.distributed.runtime.devices import leased_device
from weakshot.distributed.runtime.memory import watch_memory
from weakshot.distributed.workers import collectives
from weakshot.distributed.workers.failures import CollectiveFailed, GpuMemoryFull, WorkerProcess

_ORPHAN_SECONDS = 10
"""Ray usually ends a dismissed worker sooner, and then does not report it as a crash."""

Errand = Callable[[Any, Peers], None]
"""Takes the mailbox, and this worker's place among the others."""


def serve_as_rank(cluster: Cluster, mailbox: Any, timeout: int) -> None:
    """Join the group, then do each errand that is posted, until an empty one."""
    context, peers = ray.train.get_context(), None
    torch.set_num_threads(cluster.threads)
    with _relaying_errors(mailbox):
        device = leased_device(cluster.gpu, _own_gpu() if cluster.gpu else 0)
        lone = Peers(context.get_world_rank(), context.get_world_size(), device)
        os.environ.update(
            RANK=str(lone.rank),
            WORLD_SIZE=str(lone.count),
            LOCAL_RANK=str(device.index if cluster.gpu else context.get_local_rank()),
            DS_ACCELERATOR=device.type,
        )
        _introduce(mailbox, f"rank {lone.rank}")
        try:
            peers = collectives.join(lone, cluster.scratch, timeout)
        except RuntimeError as error:  # torch.distributed raises several kinds.
            raise CollectiveFailed(str(error)) from error
        _send(mailbox, "joined", None)
    number = 0
    while True:  # After an error too: the driver asks which ranks still live.
        number, work = ray.get(mailbox.work_after.remote(number))
        if not work:
            break
        if peers:
            cloudpickle.loads(work)(mailbox, peers)
    if peers:
        dist.destroy_process_group()


def carry_out(errand: Errand, leases: Sequence[Lease], mailbox: Any, peers: Peers) -> None:
    """`leases` are the driver's. A worker stops writing when the driver has lost one."""
    _send(mailbox, "began", None)
    with _relaying_errors(mailbox), writing_under(leases):
        errand(mailbox, peers)


def as_rank(work: Callable[[Place], Any], mailbox: Any, peers: Peers) -> None:
    report = partial(_send, mailbox, "event") if peers.rank == 0 else ignore
    _deliver(mailbox, peers.rank, partial(work, Place(peers, report, deepspeed=True)))


def claim_items(
    work: Callable[..., Any], items: Sequence[tuple[int, Any]], mailbox: Any, peers: Peers
) -> None:
    while (at := ray.get(mailbox.claim.remote())) < len(items):
        index, item = items[at]
        _one_item(work, index, item, mailbox, peers)
    # Each rank signs off, so that none claims an item of the next map by mistake.
    _send(mailbox, -1 - peers.rank, None)


class Hand:
    """An actor that does one item after another.

    A task would not do: a process that has used one GPU cannot move to its next lease's.
    """

    def __init__(self, number: int, cluster: Cluster, mailbox: Any) -> None:
        self._number, self._cluster, self._mailbox = number, cluster, mailbox
        torch.set_num_threads(cluster.threads)

    def start(self) -> None:
        with _relaying_errors(self._mailbox):
            self._peers = Peers(device=leased_device(self._cluster.gpu))
            _introduce(self._mailbox, f"worker {self._number}")
            _send(self._mailbox, "free", self._number)

    def do(self, work: Callable[..., Any], leases: Sequence[Lease], index: int, item: Any) -> None:
        carry_out(partial(_one_item, work, index, item), leases, self._mailbox, self._peers)
        _send(self._mailbox, "free", self._number)


def _own_gpu() -> int:
    """A rank sees all the GPUs that the group has on its node."""
    return os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(str(ray.get_gpu_ids()[0]))


def _introduce(mailbox: Any, name: str) -> None:
    _send(mailbox, "up", WorkerProcess.this(name))
    mailbox.halted.remote().future().add_done_callback(_on_halt)


def _on_halt(request: Future[None]) -> None:
    signals.asked.set()
    if request.exception():  # The mailbox is gone, and a rank in a collective would never notice.
        threading.Timer(_ORPHAN_SECONDS, os._exit, [1]).start()


@contextmanager
def _relaying_errors(mailbox: Any) -> Iterator[None]:
    try:
        yield
    except signals.Stopped:
        _send(mailbox, "halted", None)
    except (UsageError, OSError) as error:
        _send(mailbox, "error", error)
    except torch.OutOfMemoryError as error:
        _send(mailbox, "error", GpuMemoryFull(str(error)))
    except Exception as error:
        # gloo reports a dead peer, and a time-out, as a plain RuntimeError.
        if isinstance(error, dist.DistError) or "gloo/transport" in str(error):
            os.write(2, traceback.format_exc().encode())  # Only the first error is relayed.
            _send(mailbox, "error", CollectiveFailed(str(error)))
        else:
            _send(mailbox, "error", RuntimeError(f"A worker failed:\n{traceback.format_exc()}"))


def _one_item(work: Callable[..., Any], index: int, item: Any, mailbox: Any, peers: Peers) -> None:
    alone = Place(Peers(device=peers.device), partial(_send, mailbox, "event"))
    _deliver(mailbox, index, partial(work, item, alone))


def _deliver(mailbox: Any, index: int, work: Callable[[], Any]) -> None:
    with watch_memory() as peak:
        result = work()
    _send(mailbox, "event", Event(peak=peak))
    _send(mailbox, index, result)


def _send(mailbox: Any, kind: str | int, content: Any) -> None:
    """Letters from one process arrive in order. A result's kind is its index."""
    ray.get(mailbox.send.remote(cloudpickle.dumps((kind, content))))
