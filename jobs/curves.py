"""Training curves for TensorBoard, a folder per stage."""

from collections.abc import Mapping
from pathlib import Path

from tensorboard.summary import Writer


class CurveWriter:
    """Without a folder it writes nothing."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._writers: dict[str, Writer] = {}
        # They are replayed from the store, and would otherwise be drawn twice.
        for old in folder.glob("*/events.out.tfevents.*") if folder else ():
            old.unlink()

    def add(self, stage: str, step: int, scalars: Mapping[str, float]) -> None:
        if self._folder is None or not scalars:
            return
        if stage not in self._writers:
            self._writers[stage] = Writer(str(self._folder / stage.replace(" ", "-")))
        for name, value in scalars.items():
            self._writers[stage].add_scalar(name, value, step)

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()
