"""Workers on Ray: a Ray Train group for work done together, and actors for maps.

Work that loses a worker or a node starts again, and goes on from what it has stored.
"""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError

from weakshot.distributed import errands, stopping
from weakshot.distributed.capacity import draining_nodes
from weakshot.distributed.cluster import ANYWHERE, Cluster, beside_us, connect
from weakshot.distributed.errands import WorkerLost
from weakshot.distributed.mailbox import Mailbox
from weakshot.distributed.place import Event, Listener, Place, ignore, local_gpus
from weakshot.distributed.train_group import Host
from weakshot.distributed.workers import Item, Result, Workers, unheard

_POLL_SECONDS = 1  # A letter ends the wait at once, and each poll takes time from the workers.
_PARTING_SECONDS = 30
_QUIET_SECONDS = 90


class RayWorkers(Workers):
    def __init__(
        self,
        count: int,
        address: str | None,
        retries: int,
        say: Callable[[str], object] = unheard,
        cluster: Cluster | None = None,
    ) -> None:
        """A given `cluster` is one that this process has joined, and has a share of."""
        self.count, self._address, self._retries, self._share = count, address, retries, cluster
        self._say, self._stack = say, ExitStack()
        self._host: Any = None
        self._group: ray.ObjectRef | None = None
        self._hands: list[Any] = []
        self._free: list[int] = []
        self._calls: list[ray.ObjectRef] = []

    @cached_property
    def cluster(self) -> Cluster:
        joining = connect(self.count, self._address, local_gpus(), self._say)
        return self._share or self._stack.enter_context(joining)

    @cached_property
    def _mailbox(self) -> Any:
        self._join()
        return ray.remote(Mailbox).options(max_concurrency=10_000, **beside_us()).remote()

    def check(self) -> None:
        if self._address is not None or ray.is_initialized():
            self._join()

    def together(self, work: Callable[[Place], Result], listener: Listener = ignore) -> Result:
        results: dict[int, Any] = {}
        reported = 0

        def listen(event: Event) -> None:
            nonlocal reported
            reported += event.images
            listener(event)

        def attempt() -> None:
            listen(Event(-reported, earlier=True))  # The work will report its checkpoint's share.
            results.clear()
            self._post(partial(errands.as_rank, work))
            self._collect(results, self.count, listen, saves=True)

        self._persist(attempt)
        return results[0]

    def map(
        self,
        work: Callable[[Item, Place], Result],
        items: Sequence[Item],
        listener: Listener = ignore,
    ) -> list[Result]:
        results: dict[int, Any] = {}

        def attempt() -> None:
            for signed_off in [at for at in results if at < 0]:
                del results[signed_off]
            left = {at: item for at, item in enumerate(items) if at not in results}
            if self._group is None:
                self._collect(results, len(items), listener, self._dealer(work, left))
            else:  # It holds the resources that the hands would wait for.
                self._post(partial(errands.claim_items, work, [*left.items()]))
                self._collect(results, len(items) + self.count, listener)

        if items:
            self._persist(attempt)
        return [results[at] for at in range(len(items))]

    def close(self) -> None:
        if self._holds_shared_resources():
            with suppress(RayError):
                self._mailbox.post.remote(b"")
                ray.wait([self._group], timeout=_PARTING_SECONDS)
        self._disband(wait=False)
        vars(self).pop("cluster", None)
        self._stack.close()

    def _join(self) -> Cluster:
        return self.cluster

    def _holds_shared_resources(self) -> bool:
        """Whether there is a group, on a cluster that does not end with us."""
        return self._group is not None and bool(self._share or not self.cluster.scratch)

    def _persist(self, attempt: Callable[[], None]) -> None:
        """Any failure but a loss stops all the work."""
        try:
            for retry in range(1, self._retries + 2):
                try:
                    with stopping.patiently():
                        return attempt()
                except (WorkerLost, RayError) as error:
                    stopping.check()
                    if retry > self._retries:
                        raise WorkerLost(
                            f"A worker was lost {retry} times, which is more than engine.retries. "
                            f"Is a node out of memory? The last time: {error}"
                        ) from error
                    self._say(f"A worker was lost. Trying again ({retry} of {self._retries}).")
                    self._disband(wait=True)
        except BaseException as error:
            self._disband(wait=isinstance(error, Exception) and self._holds_shared_resources())
            self.close()
            raise

    def _disband(self, *, wait: bool) -> None:
        """End the group and the hands, so that their letters cease.

        Ranks fail without the mailbox, and Ray Train then frees their resources, if we `wait` for
        it. Otherwise a cluster that has no dashboard keeps them reserved until our job ends.
        """
        mailbox, group, self._group = vars(self).pop("_mailbox", None), self._group, None
        if mailbox is None:
            return
        with suppress(RayError):
            self._dismiss_hands()
            ray.kill(mailbox)
            if group is not None:
                if wait:
                    ray.wait([group], timeout=_PARTING_SECONDS)
                ray.kill(self._host)

    def _dismiss_hands(self) -> None:
        self._free, self._calls = [], []
        while self._hands:
            ray.kill(self._hands.pop())

    def _post(self, errand: Callable[..., None]) -> None:
        mailbox = self._mailbox
        if self._group is None:
            self._dismiss_hands()
            self._host = ray.remote(Host).options(**beside_us()).remote()
            self._group = self._host.run.remote(self.count, self.cluster, mailbox)
        mailbox.post.remote(cloudpickle.dumps(partial(errands.relaying_errors, errand, mailbox)))

    def _dealer(self, work: object, items: Mapping[int, object]) -> Callable[[], None]:
        """What gives an item to each free hand. A busy cluster may never start some of them."""
        cluster, mailbox, queue = self.cluster, self._mailbox, deque(items.items())
        needs = {"num_cpus": cluster.threads, "num_gpus": +cluster.gpu, **ANYWHERE}
        for number in range(len(self._hands), min(self.count, len(items))):
            hand = ray.remote(errands.Hand).options(**needs)
            self._hands.append(hand.remote(number, cluster.threads, mailbox))
            self._calls.append(self._hands[-1].report_free.remote())
        shared = ray.put(work)

        def deal() -> None:
            while queue and self._free:
                self._calls.append(
                    self._hands[self._free.pop()].do.remote(shared, *queue.popleft())
                )

        return deal

    def _collect(
        self,
        results: dict[int, Any],
        count: int,
        listener: Listener,
        deal: Callable[[], None] = lambda: None,
        *,
        saves: bool = False,
    ) -> None:
        """Pass events on until there are `count` results. Work that `saves` is let stop itself."""
        nodes: list[str] = []
        complain_at: float | None = time.monotonic() + _QUIET_SECONDS
        while len(results) < count:
            deal()
            for letter in ray.get(self._mailbox.collect.remote(_POLL_SECONDS)):
                kind, content = cloudpickle.loads(letter)
                if kind == "event":
                    listener(content)
                elif kind == "free":
                    self._free.append(content)
                elif kind == "began":
                    nodes.append(content)
                    complain_at = None
                elif kind == "error":
                    raise content
                else:
                    results[kind] = content
            if not saves or len(nodes) < self.count:
                stopping.check()
            elif stopping.asked.is_set() or not draining_nodes().isdisjoint(nodes):
                self._mailbox.halt.remote()
            if complain_at and time.monotonic() > complain_at:
                self._say(f"Waiting for the cluster to provide {self.count} workers.")
                complain_at = None
            running = [*self._calls, *filter(None, [self._group])]
            ended = ray.wait(running, num_returns=len(running), timeout=0)[0]
            self._calls = [call for call in self._calls if call not in ended]
            ray.get(ended)  # Raises if a process died.
