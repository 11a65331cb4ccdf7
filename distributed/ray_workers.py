"""Workers on Ray: a Ray Train group for work done together, and tasks for maps."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import ray
import torch
from ray import cloudpickle

from weakshot.core.errors import UsageError
from weakshot.core.peers import Peers
from weakshot.distributed.cluster import Cluster, connect
from weakshot.distributed.mailbox import Mailbox
from weakshot.distributed.place import Listener, Place, ignore, local_device, local_gpus
from weakshot.distributed.train_group import run_group
from weakshot.distributed.workers import Item, Result, Workers

_POLL_SECONDS = 0.25
_PARTING_SECONDS = 30


class RayWorkers(Workers):
    def __init__(self, count: int, address: str | None) -> None:
        self.count, self._address = count, address
        self._stack = ExitStack()
        self._group: ray.ObjectRef | None = None

    @cached_property
    def cluster(self) -> Cluster:
        return self._stack.enter_context(connect(self.count, self._address, local_gpus()))

    @cached_property
    def _mailbox(self) -> Any:
        self._join()
        return ray.remote(Mailbox).options(num_cpus=0, max_concurrency=10_000).remote()

    def check(self) -> None:
        if self._address is not None or ray.is_initialized():
            self._join()

    def together(self, work: Callable[[Place], Result], listener: Listener = ignore) -> Result:
        return self._on_group(partial(_as_rank, work), self.count, listener)[0]

    def map(
        self,
        work: Callable[[Item, Place], Result],
        items: Sequence[Item],
        listener: Listener = ignore,
    ) -> list[Result]:
        if not items:
            return []
        if self._group is not None:  # It holds the resources that tasks would wait for.
            # Each rank also signs off, so that none claims an item of the next map by mistake.
            letters = len(items) + self.count
            return self._on_group(partial(_claim_items, work, items), letters, listener)[
                : len(items)
            ]
        cluster = self.cluster
        # max_calls=0 keeps a GPU worker's process, and its loaded backbone, between tasks.
        task = ray.remote(num_cpus=cluster.threads, num_gpus=+cluster.gpu, max_calls=0)(_as_task)
        shared: Any = ray.put(work)
        queue = iter(enumerate(items))
        running: list[Any] = []

        def start_next() -> None:
            if following := next(queue, None):
                running.append(task.remote(shared, *following, cluster.threads, self._mailbox))

        for _ in range(self.count):  # No more at once, however many slots the cluster has free.
            start_next()
        return self._collect(len(items), running, listener, start_next)

    def close(self) -> None:
        if self._group is not None and self.cluster.scratch is None:
            # On a cluster that outlives us, the group must give its resources back.
            self._mailbox.post.remote(b"")
            ray.wait([self._group], timeout=_PARTING_SECONDS)
        self._abandon()

    def _join(self) -> Cluster:
        return self.cluster

    def _abandon(self) -> None:
        if self._group is not None:
            ray.cancel(self._group, force=True)
        self._group = None
        for started in ("_mailbox", "cluster"):
            vars(self).pop(started, None)
        self._stack.close()

    def _on_group(self, work: Callable[..., None], results: int, listener: Listener) -> list[Any]:
        mailbox = self._mailbox
        if self._group is None:
            launch = ray.remote(num_cpus=0, max_retries=0)(run_group)
            self._group = launch.remote(self.count, self.cluster, mailbox)
        mailbox.post.remote(cloudpickle.dumps(partial(_relaying_errors, work, mailbox)))
        return self._collect(results, [self._group], listener, lambda: None)

    def _collect(
        self, count: int, running: list[Any], listener: Listener, on_result: Callable[[], None]
    ) -> list[Any]:
        """Pass events on until `count` results are in. A failure stops all the work."""
        results: dict[int, Any] = {}
        try:
            while len(results) < count:
                for letter in ray.get(self._mailbox.collect.remote(_POLL_SECONDS)):
                    kind, content = cloudpickle.loads(letter)
                    if kind == "event":
                        listener(content)
                    elif kind == "error":
                        raise content
                    else:
                        results[kind] = content
                        on_result()
                ended, running[:] = ray.wait(running, num_returns=len(running), timeout=0)
                ray.get(ended)  # Raises if a process died.
        except BaseException:
            self._abandon()
            raise
        return [results[index] for index in range(count)]


def _send(mailbox: Any, kind: str | int, content: Any) -> None:
    """Letters from one process arrive in order. A result's kind is its index."""
    ray.get(mailbox.send.remote(cloudpickle.dumps((kind, content))))


def _relaying_errors(work: Callable[..., None], mailbox: Any, peers: Peers) -> None:
    try:
        work(mailbox, peers)
    except (UsageError, OSError) as error:
        _send(mailbox, "error", error)
    except Exception:
        _send(mailbox, "error", RuntimeError(f"A worker failed:\n{traceback.format_exc()}"))


def _as_rank(work: Callable[[Place], Any], mailbox: Any, peers: Peers) -> None:
    report = partial(_send, mailbox, "event") if peers.rank == 0 else ignore
    _send(mailbox, peers.rank, work(Place(peers, report, deepspeed=True)))


def _one_item(work: Callable[..., Any], index: int, item: Any, mailbox: Any, peers: Peers) -> None:
    alone = Place(Peers(device=peers.device), partial(_send, mailbox, "event"))
    _send(mailbox, index, work(item, alone))


def _claim_items(
    work: Callable[..., Any], items: Sequence[Any], mailbox: Any, peers: Peers
) -> None:
    while (index := ray.get(mailbox.claim.remote())) < len(items):
        _one_item(work, index, items[index], mailbox, peers)
    _send(mailbox, len(items) + peers.rank, None)


def _as_task(work: Callable[..., Any], index: int, item: Any, threads: int, mailbox: Any) -> None:
    torch.set_num_threads(threads)
    _relaying_errors(partial(_one_item, work, index, item), mailbox, Peers(device=local_device()))
