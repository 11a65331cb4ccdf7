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
    """A global batch of M samples, as one rank sees it.

    `inputs` holds only this rank's m samples, which are `world.share(M)`. Every other field covers
    all M.
    """

    inputs: Tensor
    """Images [m, 3, S, S] in uint8, or features [m, D]."""
    labels: Tensor
    rows: Tensor
    """Each sample's row in its data set, which indexes any per-sample state."""
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    """Further per-sample values by name, such as loss weights. Each is [M, ...]."""


class Phase(NamedTuple):
    """One optimiser step on the objective's child that is named `module`.

    The loss and the logged `terms` are this rank's part of a mean over the global batch, so their
    sums over the ranks are the true values.
    """

    module: str
    loss: Tensor
    terms: Mapping[str, Tensor] = {}
    more: bool = False
    """Whether it only adds its gradient to that of the module's next phase, and takes no step."""


class Objective(nn.Module):
    """Named child modules, an optimiser for some of them, and the phases of a step.

    Checkpoints hold the whole state dict, so per-sample state belongs in buffers.
    """

    def optimizers(self) -> dict[str, OptimizerSettings]:
        """Return the optimiser settings of each child module that trains, by the child's name."""
        raise NotImplementedError

    def phases(self, step: int, batches: Mapping[str, Batch], world: World) -> Iterator[Phase]:
        """Yield the losses of one step, given a batch from each named stream.

        The loop updates each phase's module before it resumes the generator, so a later phase sees
        the new weights.
        """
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
