"""What `auto` is given: features that it can only pass over, and what is known of each row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

FOLDS = 5
UNKNOWN, NO_CLASS = -2, -1

Work = Callable[..., Sequence[Tensor]]
"""Takes a chunk of unit features [n, D], then the same rows of each column."""


def deal(groups: np.ndarray, count: int) -> np.ndarray:
    """A fold for each row in turn, so that classes spread evenly. Copies go with the first."""
    _, firsts, positions = np.unique(groups, return_index=True, return_inverse=True)
    return (firsts.argsort().argsort() % count)[positions]


class Rows(Protocol):
    def gather(self, work: Work, *columns: Tensor) -> list[Tensor]:
        """The results of all chunks, end to end."""

    def total(self, work: Work, *columns: Tensor) -> list[Tensor]:
        """The results of all chunks, added up."""


@dataclass(frozen=True)
class Labelling:
    """Every tensor is [N], over the web rows and then the clean ones."""

    classes: int
    web: int
    labels: Tensor
    known: Tensor
    """The true class, NO_CLASS or UNKNOWN."""
    silent: Tensor
    """Rows that are judged, but that nothing is learnt from."""
    groups: Tensor
    """A number that copies share."""
    other: int | None = None
    """The catch-all class."""

    @cached_property
    def is_web(self) -> Tensor:
        return torch.arange(len(self.labels)) < self.web

    @cached_property
    def is_other(self) -> Tensor:
        return self.labels == (NO_CLASS if self.other is None else self.other)

    @cached_property
    def noisy(self) -> Tensor:
        return self.is_web & ~self.silent

    @cached_property
    def shots(self) -> Tensor:
        return ~self.is_web & ~self.silent & ~self.is_other

    @cached_property
    def reviewed(self) -> Tensor:
        return self.noisy & (self.known != UNKNOWN) & ~self.is_other

    def by_class(self, values: Tensor) -> Tensor:
        """[N, ...] -> [C, ...], summed by label."""
        return values.new_zeros(self.classes, *values.shape[1:]).index_add(0, self.labels, values)

    def folds(self, rng: np.random.Generator) -> Tensor:
        """Dealt in turn within each class, clean rows first. Copies follow the first of them."""
        order = np.lexsort((rng.random(len(self.labels)), self.labels, self.is_web))
        folds = np.empty(len(order), np.int64)
        folds[order] = deal(self.groups.numpy()[order], FOLDS)
        return torch.from_numpy(folds)
