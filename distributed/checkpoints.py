"""Checkpoints: one safetensors file that any number of workers can resume from."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from safetensors import safe_open

from weakshot.core.objectives.base import Objective
from weakshot.core.peers import Peers
from weakshot.data_pipes.files import check_version
from weakshot.data_pipes.storage.cache import local_copy
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.weights import load_tensors, save_tensors
from weakshot.distributed.engine import Engine

CHECKPOINT_VERSION = 1
CHECKPOINT = "checkpoint.safetensors"

Curves = list[tuple[int, dict[str, float]]]


class Position(NamedTuple):
    step: int
    """The steps taken. Batches are a function of the step, so no reader's state is needed."""
    curves: Curves


def save(
    path: Location, objective: Objective, engines: Mapping[str, Engine], at: Position, peers: Peers
) -> None:
    """Every rank must call this, since ZeRO spreads the optimiser's state over them."""
    tensors = {f"objective/{name}": value for name, value in objective.state_dict().items()}
    for module, engine in engines.items():
        tensors |= {f"optimizer/{module}/{name}": value for name, value in engine.state().items()}
    if peers.rank == 0:
        about = {"format_version": str(CHECKPOINT_VERSION), "position": json.dumps(at)}
        save_tensors(path, tensors, about)


def restore_weights(path: Location, objective: Objective) -> Position:
    """Call this before making engines, which copy the weights."""
    if not path.exists():
        return Position(0, [])
    state = load_tensors(path, "objective/")
    with safe_open(local_copy(path), "pt") as file:
        about = file.metadata()
    check_version(path, int(about["format_version"]), CHECKPOINT_VERSION)
    objective.load_state_dict(state)
    step, curves = json.loads(about["position"])
    return Position(step, [tuple(point) for point in curves])


def restore_optimizers(path: Location, engines: Mapping[str, Engine], steps: int) -> None:
    for module, engine in engines.items():
        engine.load_state(load_tensors(path, f"optimizer/{module}/"), steps)
