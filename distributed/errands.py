"""The workers' side of `RayWorkers`: doing the work, and writing back to the mailbox."""

import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ray
import torch
from ray import cloudpickle

from weakshot.core.errors import UsageError
from weakshot.core.peers import Peers
from weakshot.distributed.memory import watch_memory
from weakshot.distributed.place import Event, Place, ignore, local_device
from weakshot.distributed.stopping import Stopped


class WorkerLost(OSError):
    """No fault of the work's, so it is worth another try."""


def relaying_errors(errand: Callable[..., None], mailbox: Any, peers: Peers) -> None:
    _send(mailbox, "began", ray.get_runtime_context().get_node_id())
    try:
        errand(mailbox, peers)
    except Stopped:
        _send(mailbox, "error", WorkerLost("its node was being shut down"))
    except (UsageError, OSError) as error:
        _send(mailbox, "error", error)
    except Exception as error:
        # gloo reports a dead peer as a plain RuntimeError.
        if isinstance(error, torch.distributed.DistError) or "gloo/transport" in str(error):
            _send(mailbox, "error", WorkerLost(str(error)))
        else:
            _send(mailbox, "error", RuntimeError(f"A worker failed:\n{traceback.format_exc()}"))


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

    def __init__(self, number: int, threads: int, mailbox: Any) -> None:
        self._number, self._mailbox = number, mailbox
        torch.set_num_threads(threads)

    def report_free(self) -> None:
        _send(self._mailbox, "free", self._number)

    def do(self, work: Callable[..., Any], index: int, item: Any) -> None:
        errand = partial(_one_item, work, index, item)
        relaying_errors(errand, self._mailbox, Peers(device=local_device()))
        self.report_free()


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
