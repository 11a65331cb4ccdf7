"""What every stage of a run shares, and the wrapper that makes a stage resumable."""

import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from weakshot.core.progress import Event, Listener, Peak
from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.files import SCRATCH, fingerprint
from weakshot.data_pipes.storage.locations import Location
from weakshot.distributed.runtime.devices import within_cpu_quota
from weakshot.distributed.runtime.memory import watch_memory
from weakshot.distributed.workers.base import IN_PROCESS, Workers
from weakshot.jobs.config.schema import ROLES, Config
from weakshot.jobs.output.curves import CurveWriter
from weakshot.jobs.output.display import Display
from weakshot.jobs.pipeline.store import Artifact, Store

Build = Callable[[Location, Listener], Mapping[str, Any] | None]


class SkippedFile(NamedTuple):
    source: str
    reason: str
    input: str
    """The SRC that holds it."""


@dataclass
class Job:
    config: Config
    store: Store
    display: Display
    workers: Workers = IN_PROCESS
    curves: CurveWriter = field(default_factory=CurveWriter)
    sets: dict[str, Samples] = field(default_factory=dict)
    """By role: a manifest of images, or a feature store when no backbone runs."""
    origins: dict[str, Samples] = field(default_factory=dict)
    """By role: the `input` that each `id` comes from."""
    withheld: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The ids of the web images that are scored but never trained on."""
    verified: dict[int, str | None] = field(default_factory=dict)
    """From a reviewed web image's id to its class, or to None if it has none."""
    groups: dict[str, Samples] = field(default_factory=dict)
    """By role: the `duplicate_group` of each `id`."""
    backbone: Artifact | None = None
    """The backbone as it was given."""
    skipped: list[SkippedFile] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    timings: dict[str, dict[str, Any]] = field(default_factory=dict)
    profile: Location | None = None
    """The folder for traces, if they are wanted."""
    traces: list[Location] = field(default_factory=list)
    _seen: dict[str, Artifact] = field(default_factory=dict)

    def note(self, text: str) -> None:
        """Tell the user now, and again in metrics.json and the report."""
        if text not in self.notes:
            self.notes.append(text)
            self.display.say(f"Note: {text}")

    def trace(self, title: str) -> Location | None:
        """Where a stage that is about to run writes its trace."""
        if self.profile is None:
            return None
        self.traces.append(self.profile / f"{'-'.join(re.findall('[A-Za-z0-9]+', title))}.json")
        return self.traces[-1]

    def groups_of(self, role: str, samples: Samples) -> np.ndarray:
        """A number for each of a role's samples, which only its copies in any set share."""
        known = self.groups[role]
        numbers = known.table["duplicate_group"].fill_null(0).to_numpy()
        alone = -(np.arange(1, len(known) + 1) * len(ROLES) + ROLES.index(role))
        return np.where(numbers > 0, numbers, alone)[known.rows_of(samples)]

    def stage(
        self, title: str, kind: str, version: int, depends: object, build: Build, images: int = 0
    ) -> Artifact:
        """Find the artifact, or `build` it into a folder that may hold an interrupted attempt.

        `depends` must cover all that the result depends on, and `version` must rise whenever the
        code changes that result. What `build` returns is kept as the artifact's facts.
        """
        key = fingerprint(kind, version, depends)
        if key in self._seen:
            return self._seen[key]
        artifact, reused = self.store.find(kind, key), True
        if artifact is None:
            with self.store.lock(key, lambda who: self.display.say(f"{title}: waiting for {who}")):
                if (artifact := self.store.find(kind, key)) is None:
                    facts = self._build(title, self.store.folder(kind, key), build, images)
                    artifact, reused = self.store.publish(kind, key, facts), False
        if reused:
            for step, scalars in artifact.facts.get("curves", []):
                self.curves.add(title, step, scalars)
        timing = self.timings[title] = artifact.facts["timing"] | {"reused": reused}
        self.display.say(f"{title}: {'reused' if reused else describe(timing)}")
        self._seen[key] = artifact
        return artifact

    def _build(self, title: str, folder: Location, build: Build, images: int) -> dict[str, Any]:
        folder.mkdir(parents=True, exist_ok=True)
        _sweep(folder)
        meter = StageMeter(images)
        with self.display.bar(title, images) as advance:

            def listener(event: Event) -> None:
                meter.add(event)
                advance(event.images, event.earlier)
                self.curves.add(title, event.step, event.scalars)
                if event.note:
                    self.note(f"{title}: {event.note}")

            # Building a network draws random numbers, which must not disturb a caller's stream.
            with torch.random.fork_rng(devices=[]), within_cpu_quota(), watch_memory() as peak:
                facts = build(folder, listener) or {}
        _sweep(folder)
        meter.add(Event(peak=peak))
        return {**facts, "timing": meter.read()}


def _sweep(folder: Location) -> None:
    """Remove what killed writers left half done. At a URL they leave nothing."""
    for scratch in folder.glob(SCRATCH) if isinstance(folder, Path) else ():
        scratch.unlink(missing_ok=True)


class StageMeter:
    def __init__(self, images: int) -> None:
        self._images, self._began = images, time.monotonic()
        self._waited = self._spent = 0.0
        self._peak = Peak()

    def add(self, event: Event) -> None:
        self._images -= event.images if event.earlier else 0
        self._waited += event.waited
        self._spent += event.spent
        self._peak.include(event.peak or Peak())

    def read(self) -> dict[str, float]:
        seconds = time.monotonic() - self._began
        figures = {
            "seconds": seconds,
            "images": self._images,
            "images_per_second": self._images / seconds,
            "peak_memory_gib": self._peak.host / 2**30,
        }
        if self._peak.gpu:
            figures["peak_gpu_memory_gib"] = self._peak.gpu / 2**30
        if self._spent:
            figures["data_wait_percent"] = 100 * self._waited / self._spent
        return figures


def describe(figures: Mapping[str, Any]) -> str:
    forms = {
        "seconds": "{:.1f} s",
        "images_per_second": "{:,.0f} images/s" if figures["images"] else "",
        "data_wait_percent": "{:.0f}% data wait",
        "peak_memory_gib": "{:.1f} GiB",
        "peak_gpu_memory_gib": "{:.1f} GiB on the GPU",
    }
    return ", ".join(form.format(figures[k]) for k, form in forms.items() if form and k in figures)
