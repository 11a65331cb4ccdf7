"""Who does a piece of packing. Here it is this process; `distributed` adds the workers."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from weakshot.data_pipes.ahead import available_cores, map_ahead
from weakshot.data_pipes.storage.remote import CONNECTIONS

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Crew:
    advance: Callable[[int, bool], None] = lambda done, earlier: None
    """Takes the progress made, and whether an interrupted attempt made it."""
    threads: int = field(default_factory=available_cores)

    def spread(self, work: Callable[[Item, "Crew"], None], items: Sequence[Item]) -> None:
        """Do `work` on each item, wherever there is room, with the crew of that place."""
        for item in items:
            work(item, self)

    def ahead(
        self, work: Callable[[Item], Result], items: Iterable[Item], *, waits: bool = False
    ) -> Generator[Result, None, None]:
        """An ordered map in threads. Work that `waits` for a network gets more of them."""
        threads = max(self.threads, CONNECTIONS * waits)
        return map_ahead(work, items, threads=threads, depth=4 * threads)
