"""Progress reporting: long-running work calls a `Listener` with `Event`s."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple


@dataclass
class Peak:
    """Peak memory in bytes: resident on the host, and allocated by torch on the GPU."""

    host: int = 0
    gpu: int = 0

    def include(self, other: "Peak") -> None:
        """Raise each figure to `other`'s, where that is higher."""
        self.host, self.gpu = max(self.host, other.host), max(self.gpu, other.gpu)


class Event(NamedTuple):
    """One progress report. Every field is optional, and a sender sets only those that apply."""

    images: int = 0
    """The number of images finished since the last event."""
    scalars: Mapping[str, float] = {}
    """Points of the training curves, such as losses, at `step`."""
    step: int = 0
    earlier: bool = False
    """Whether an earlier, interrupted attempt did this work, so that it took no time now."""
    note: str = ""
    """A message to show to the user."""
    waited: float = 0
    """How many of the `spent` seconds went on waiting for data."""
    spent: float = 0
    peak: Peak | None = None


Listener = Callable[[Event], None]


def ignore(event: Event) -> None:
    """The listener of work that nobody watches."""
