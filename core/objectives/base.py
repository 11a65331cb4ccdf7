"""The contract between a method and the training loop."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from weakshot.core.settings import OptimizerSettings
from weakshot.core.world import World


@dataclass(frozen=True)
class Batch:
    """M samples. A rank holds the inputs of its own share, and everything else for all M."""

    inputs: Tensor
    """Images [m, 3, S, S] in uint8, or features [m, D]."""
    labels: Tensor
    rows: Tensor
    """Each sample's row in its data set, which indexes any per-sample state."""
    extras: Mapping[str, Tensor] = field(default_factory=dict)


class Phase(NamedTuple):
    """One optimiser step. The loss and the logged terms are this rank's share of global means."""

    module: str
    loss: Tensor
    terms: Mapping[str, Tensor] = {}


class Objective(nn.Module):
    """Named child modules, an optimiser for some of them, and the phases of a step.

    Checkpoints hold the whole state dict, so per-sample state belongs in buffers.
    """

    def optimizers(self) -> dict[str, OptimizerSettings]:
        """The children that train, by name."""
        raise NotImplementedError

    def phases(self, step: int, batches: Mapping[str, Batch], world: World) -> Iterator[Phase]:
        """Yield losses in order. Each one's module is updated before the generator resumes."""
        raise NotImplementedError

    def end_epoch(self, epoch: int, world: World) -> None:
        """Called on every rank after each pass over the first stream."""


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Let gradients pass through a module without reaching its parameters or their hooks."""
    module.requires_grad_(False)
    try:
        yield
    finally:
        module.requires_grad_(True)
