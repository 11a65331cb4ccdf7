"""Checkpoints: each is one safetensors file that any number of workers can resume from."""

import json
import logging
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from weakshot.core.objectives.base import Objective
from weakshot.core.world import World
from weakshot.data_pipes.storage.cache import local_copy
from weakshot.data_pipes.storage.files import check_version
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.weights import dense, save_dense
from weakshot.distributed.training.engine import Engine

logger = logging.getLogger(__name__)


CHECKPOINT_VERSION = 1
_PATTERN = "checkpoint-*.safetensors"

Curves = list[tuple[int, dict[str, float]]]
"""The logged scalars so far, as (step, values by name)."""


class Position(NamedTuple):
    """How far a training run has come."""

    step: int
    """The steps taken. Batches are a function of the step, so no reader's state is needed."""
    curves: Curves
    seen: int
    """A digest of how often those steps saw each sample."""


class Checkpoint(NamedTuple):
    """A loaded checkpoint. Restoring hands its tensors over, so it can be done only once."""

    at: Position
    tensors: dict[str, Tensor]

    def restore_weights(self, objective: Objective) -> None:
        """Load the objective's state. Call this before making engines, which copy the weights."""
        objective.load_state_dict(self._under("objective/"))

    def restore_optimizers(self, engines: Mapping[str, Engine]) -> None:
        """Load each engine's optimiser state. Every rank must call this."""
        for module, engine in engines.items():
            engine.load_state(self._under(f"optimizer/{module}/"), self.at.step)

    def _under(self, prefix: str) -> dict[str, Tensor]:
        names = [name for name in self.tensors if name.startswith(prefix)]
        return {name.removeprefix(prefix): self.tensors.pop(name) for name in names}


class Saver:
    """Writes checkpoints to a folder, one at a time, while training goes on."""

    def __init__(self, folder: Location, world: World) -> None:
        self._folder, self._world = folder, world
        self._thread = ThreadPoolExecutor(1, "weakshot-checkpoint")
        self._pending: Future[None] | None = None

    def save(self, objective: Objective, engines: Mapping[str, Engine], at: Position) -> None:
        """Copy the state now, and start writing it.

        Rank 0 writes the file, but every rank must call this, since ZeRO shards the optimiser.
        """
        self.wait()
        tensors = {f"objective/{name}": value for name, value in objective.state_dict().items()}
        for module, engine in engines.items():
            state = engine.state()
            tensors |= {f"optimizer/{module}/{name}": value for name, value in state.items()}
        if self._world.rank == 0:
            self._pending = self._thread.submit(_write, self._folder, dense(tensors), at)

    def wait(self) -> None:
        """Return once the last checkpoint is whole, or raise what stopped it."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        """Let a write finish, since a failed run resumes from it. This raises nothing."""
        self._thread.shutdown()


def _write(folder: Location, tensors: dict[str, Tensor], at: Position) -> None:
    """Write a checkpoint, and delete all but it and the one before."""
    position = json.dumps(at)
    about = {"format_version": str(CHECKPOINT_VERSION), "position": position}
    path = folder / _PATTERN.replace("*", f"{at.step:010d}")
    save_dense(path, tensors, about | {"crc32": _checksum(position, tensors)})
    logger.debug("Saved %s", path)
    for old in _newest_first(folder)[2:]:
        old.unlink(missing_ok=True)


def latest(folder: Location, world: World, note: Callable[[str], None]) -> Checkpoint | None:
    """Load the newest intact checkpoint in `folder`, or return None if there is none.

    Each damaged one on the way is reported through `note`, and rank 0 deletes it.
    """
    for path in _newest_first(folder):
        try:
            return _read(path)
        except (SafetensorError, FileNotFoundError, KeyError, TypeError, _Damaged):
            note(f"{path} is damaged, so training goes back to before it.")
            if world.rank == 0:
                path.unlink(missing_ok=True)
    return None


def remove_all(folder: Location) -> None:
    """Delete the folder's checkpoints, and leave its other files."""
    for path in _newest_first(folder):
        path.unlink(missing_ok=True)


class _Damaged(Exception):
    pass


def _read(path: Location) -> Checkpoint:
    with safe_open(local_copy(path), "pt") as file:
        about = file.metadata()
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if not about["format_version"].isdecimal():
        raise _Damaged
    check_version(path, int(about["format_version"]), CHECKPOINT_VERSION)
    if about["crc32"] != _checksum(about["position"], tensors):
        raise _Damaged
    step, curves, seen = json.loads(about["position"])
    return Checkpoint(Position(step, [tuple(point) for point in curves], seen), tensors)


def _checksum(position: str, tensors: Mapping[str, Tensor]) -> str:
    total = zlib.crc32(position.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name}{tensor.dtype}{[*tensor.shape]}".encode(), total)
        total = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def _newest_first(folder: Location) -> list[Location]:
    return sorted(folder.glob(_PATTERN), key=lambda path: path.name, reverse=True)
