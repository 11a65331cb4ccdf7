"""How work tells whoever asked for it of its progress: it calls a `Listener` with `Event`s."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple


@dataclass
class Peak:
    """In bytes: resident on the host, and allocated by torch on the GPU."""

    host: int = 0
    gpu: int = 0

    def include(self, other: "Peak") -> None:
        self.host, self.gpu = max(self.host, other.host), max(self.gpu, other.gpu)


class Event(NamedTuple):
    """Progress, sent from the work to whoever asked for it."""

    images: int = 0
    """Finished since the last event."""
    scalars: Mapping[str, float] = {}
    step: int = 0
    earlier: bool = False
    """Whether an interrupted attempt did this work."""
    note: str = ""
    """For the user."""
    waited: float = 0
    """The seconds without a batch to work on, of those `spent`."""
    spent: float = 0
    peak: Peak | None = None


Listener = Callable[[Event], None]


def ignore(event: Event) -> None:
    """The listener of work that nobody watches."""
