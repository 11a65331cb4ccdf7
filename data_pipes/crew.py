"""Who does a piece of packing. Here it is this process; `distributed` adds the workers."""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from typing import TypeVar

from weakshot.data_pipes.storage.remote import CONNECTIONS
from weakshot.data_pipes.threads import available_cores, prefetch_map

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Crew:
    advance: Callable[[int, bool], None] = lambda done, earlier: None
    """Takes the progress made, and whether an interrupted attempt made it."""
    threads: int = field(default_factory=available_cores)

    _cores: threading.Lock = field(default_factory=threading.Lock, init=False)

    def spread(self, work: Callable[[Item, "Crew"], None], items: Sequence[Item]) -> None:
        """Do `work` on each item, wherever there is room, with the crew of that place.

        Here the next item takes over the cores while the last waits for its disk or its upload.
        """
        stopped, reporting = threading.Event(), threading.Lock()

        def advance(done: int, earlier: bool) -> None:
            if stopped.is_set():
                raise CancelledError
            with reporting:
                self.advance(done, earlier)

        crew, pool = Crew(advance, self.threads), ThreadPoolExecutor(2)
        try:
            for finished in as_completed([pool.submit(work, item, crew) for item in items]):
                finished.result()
        finally:
            stopped.set()
            pool.shutdown(cancel_futures=True)

    def ahead(
        self, work: Callable[[Item], Result], items: Iterable[Item], *, waits: bool = False
    ) -> Generator[Result, None, None]:
        """An ordered map in threads, to be closed. Work that `waits` for a network gets more."""
        threads = max(self.threads, CONNECTIONS * waits)
        with self._cores:
            yield from prefetch_map(work, items, threads=threads, depth=4 * threads)
