"""Training curves for TensorBoard, a folder per stage."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from tensorboard.summary import Writer

from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.remote import Remote


class CurveWriter:
    """Without a folder it only keeps the points, by stage and name."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._writers: dict[str, Writer] = {}
        self._last: dict[str, int] = {}
        self.points: dict[tuple[str, str], list[tuple[int, float]]] = {}
        # They are replayed from the store, and would otherwise be drawn twice.
        for old in folder.glob("*/events.out.tfevents.*") if folder else ():
            old.unlink()

    def add(self, stage: str, step: int, scalars: Mapping[str, float]) -> None:
        if not scalars or step <= self._last.get(stage, -1):  # Steps repeat after a lost worker.
            return
        self._last[stage] = step
        for name, value in scalars.items():
            self.points.setdefault((stage, name), []).append((step, value))
        if self._folder is None:
            return
        if stage not in self._writers:
            self._writers[stage] = Writer(str(self._folder / stage.replace(" ", "-")))
        for name, value in scalars.items():
            self._writers[stage].add_scalar(name, value, step)

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()


@contextmanager
def open_curves(folder: Location) -> Iterator[CurveWriter]:
    """Objects cannot be appended to, so curves reach a URL only when the run's stages are done."""
    if not isinstance(folder, Remote):
        with closing(CurveWriter(folder)) as curves:
            yield curves
        return
    with tempfile.TemporaryDirectory(prefix="weakshot-") as scratch:
        with closing(CurveWriter(Path(scratch))) as curves:
            yield curves
        for file in Path(scratch).glob("*/*"):  # One name a stage, so a rerun replaces it.
            (folder / file.parent.name / "events.out.tfevents.0").upload(file)
