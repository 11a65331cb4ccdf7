"""Timing a case's sides in turns, so that a busy moment slows all of them alike."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from weakshot.data_pipes.images.decoders import installed
from weakshot.distributed.runtime.memory import in_use, release_freed_memory, watch_memory

OURS = "weakshot"
Size = TypeVar("Size")
Sides = dict[str, Callable[[], object]]
Result = dict[str, Any]
"""One case, as it is stored."""


class Check(NamedTuple):
    """How far our result lies from an independent one."""

    what: str
    error: float
    limit: float

    def require(self) -> "Check":
        """Raise `WrongResult` unless the error is within the limit. A NaN is not."""
        if not self.error <= self.limit:
            raise WrongResult(f"{self.what} is {self.error:.3g}, and may be at most {self.limit:g}")
        return self


class Counted(float):
    """What a side returns if only some of its call is the work: the seconds that count."""


class WrongResult(ArithmeticError):
    """Nothing that fails its check is timed."""


@dataclass(frozen=True)
class Case:
    """One comparison to time: our code and its peers, which do the same work."""

    name: str
    size: str
    check: Check
    sides: Mapping[str, Callable[[], object]]
    """OURS, then its peers. Each has been called, so nothing is left to compile."""
    ceiling: str
    """What bounds the case: one of `others`, or a description of `min_seconds`."""
    min_seconds: Callable[[], float] | None = None
    others: Mapping[str, Callable[[], object]] = field(default_factory=dict)
    """They take turns too, but do other work than ours, so they are no peers."""
    images: int = 0
    """The images that one call handles, where a rate says more than a time."""
    elsewhere: Mapping[str, Callable[[], int]] = field(default_factory=dict)
    """By side, the bytes that it holds in other processes."""


@dataclass(frozen=True)
class Bench:
    """Where and how thoroughly cases are timed. Each side gets `rounds` turns."""

    device: torch.device
    scratch: Path
    rounds: int
    quick: bool = False
    """Toy sizes, which show only that everything runs."""
    turn_seconds: float = 1
    skipped: list[dict[str, str]] = field(default_factory=list)
    task: Path | None = None
    """Real images, for `job` and `embed`. Without it they make some up, and use random weights."""

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def size(self, quick: Size, cpu: Size, gpu: Size) -> Size:
        """Choose among the sizes for a quick run, a CPU and a GPU."""
        return quick if self.quick else gpu if self.on_gpu else cpu

    def has(self, module: str, wanted_for: str) -> bool:
        """Whether a module is installed. If not, what it is `wanted_for` is recorded as skipped."""
        if not installed(module):
            self.skip(wanted_for, f"{module} is not installed")
        return installed(module)

    def skip(self, what: str, why: str) -> None:
        """Record, once, that something was not measured."""
        if (entry := {"what": what, "why": why}) not in self.skipped:
            self.skipped.append(entry)

    def seconds(self, call: Callable[[], object]) -> float:
        """Return a call's mean time over one turn. Calls on a GPU queue up, as they do in a run."""
        began, calls, more = time.perf_counter(), 0, 1
        while True:
            for _ in range(more):
                if isinstance(seconds := call(), Counted):
                    return float(seconds)
            if self.on_gpu:
                torch.cuda.synchronize()
            calls, spent = calls + more, time.perf_counter() - began
            if spent >= self.turn_seconds:
                return spent / calls
            more = math.ceil((self.turn_seconds - spent) * calls / spent)

    def take_turns(self, calls: Mapping[str, Callable[[], object]]) -> dict[str, dict[str, Any]]:
        """Each call's median `seconds`, their `spread`, its `turns` and its `peak_bytes`."""
        turns: dict[str, list[float]] = {name: [] for name in calls}
        memory = {}
        for name, call in calls.items():  # Watching costs the first turn a little.
            gc.collect()
            release_freed_memory()  # Or a side would grow unseen into what the last one freed.
            before = in_use()
            with watch_memory() as peak:
                turns[name].append(self.seconds(call))
            memory[name] = peak.gpu - before.gpu if self.on_gpu else peak.host - before.host
        for _ in range(self.rounds - 1):
            for name, call in calls.items():
                turns[name].append(self.seconds(call))
        return {name: summary(turns[name], memory[name]) for name in calls}

    def time(self, case: Case) -> Result:
        """Require the case's check, time its sides, and compare ours with the fastest peer."""
        case.check.require()
        sides = self.take_turns({**case.sides, **case.others})
        for name in sides.keys() & case.elsewhere.keys():
            sides[name]["peak_bytes"] += case.elsewhere[name]()
        minimum = case.min_seconds() if case.min_seconds else sides[case.ceiling]["seconds"]
        peers, ceiling = [name for name in case.sides if name != OURS], (case.ceiling, minimum)
        return compared(case.name, case.size, case.check, sides, peers, ceiling, case.images)


def compared(
    name: str,
    size: str,
    check: Check,
    sides: dict[str, dict[str, Any]],
    peers: list[str],
    ceiling: tuple[str, float],
    images: int = 0,
) -> Result:
    """Return a case as it is stored, given each side's `summary` and the ceiling's seconds."""
    ours, (what, minimum) = sides[OURS]["seconds"], ceiling
    peer = min(peers, key=lambda side: sides[side]["seconds"], default=None)
    return {
        "name": name,
        "size": size,
        "images": images,
        "check": check._asdict(),
        "sides": sides,
        "peer": peer,
        "ratio": peer and sides[peer]["seconds"] / ours,
        "ceiling": {"what": what, "seconds": minimum, "share": minimum / ours},
    }


def relative_error(got: tuple[Tensor, ...], wanted: tuple[Tensor, ...]) -> float:
    """Return the largest relative error in norm among pairs of tensors, or NaN if any is NaN."""
    pairs = zip(got, wanted, strict=True)
    return torch.stack([(a - b).double().norm() / b.double().norm() for a, b in pairs]).max().item()


def summary(turns: list[float], memory: int | None) -> dict[str, Any]:
    """Return a side as it is stored, given its turns in seconds and its peak bytes."""
    median = statistics.median(turns)
    spread = (max(turns) - min(turns)) / median
    return {"seconds": median, "spread": spread, "turns": turns, "peak_bytes": memory}
