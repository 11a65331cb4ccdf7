"""What `auto` is given: features that it can only pass over, and what is known of each row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

FOLDS = 5
"""Each row is judged by means that were fitted on the other folds, so never by itself."""
# In place of a true class: nobody has checked the row, or it is known to show no class.
UNKNOWN, NO_CLASS = -2, -1

Work = Callable[..., Sequence[Tensor]]
"""A function of a chunk of unit features [n, D], and then the same rows of each column."""


def deal(groups: np.ndarray, count: int) -> np.ndarray:
    """Assign rows to `count` folds in rotation, so that rows sorted by class spread evenly.

    Rows that share a number in `groups` [N] are copies, and all go to the fold of the first.
    """
    _, firsts, positions = np.unique(groups, return_index=True, return_inverse=True)
    return (firsts.argsort().argsort() % count)[positions]


class Rows(Protocol):
    """Features that can be passed over in chunks, but that no process holds whole.

    A "column" is any tensor with an entry for each row. It is cut into the same chunks.
    """

    def gather(self, work: Work, *columns: Tensor) -> list[Tensor]:
        """Run `work` on every chunk, and concatenate each of its outputs in row order."""

    def total(self, work: Work, *columns: Tensor) -> list[Tensor]:
        """Run `work` on every chunk, and sum each of its outputs over the chunks."""


@dataclass(frozen=True)
class Labelling:
    """The given labels, and what is known for certain.

    Every tensor is [N], over the web rows and then the clean ones.
    """

    classes: int
    """The number of classes."""
    web: int
    """The number of web rows."""
    labels: Tensor
    known: Tensor
    """The true class, NO_CLASS or UNKNOWN."""
    silent: Tensor
    """A mask of the rows that are scored but never learnt from, such as copies."""
    groups: Tensor
    """A number that copies share."""
    other: int | None = None
    """The catch-all class for images of no other class, if there is one."""

    @cached_property
    def is_web(self) -> Tensor:
        return torch.arange(len(self.labels), device=self.labels.device) < self.web

    @cached_property
    def is_other(self) -> Tensor:
        """A mask of the rows that are labelled as the catch-all class."""
        return self.labels == (NO_CLASS if self.other is None else self.other)

    @cached_property
    def noisy(self) -> Tensor:
        """A mask of the web rows that the model learns from."""
        return self.is_web & ~self.silent

    @cached_property
    def shots(self) -> Tensor:
        """A mask of the clean rows that the model learns from, outside the catch-all class."""
        return ~self.is_web & ~self.silent & ~self.is_other

    @cached_property
    def reviewed(self) -> Tensor:
        """A mask of the `noisy` rows whose truth is known, outside the catch-all class."""
        return self.noisy & (self.known != UNKNOWN) & ~self.is_other

    def by_class(self, values: Tensor) -> Tensor:
        """[N, ...] -> [C, ...], summed by label."""
        return values.new_zeros(self.classes, *values.shape[1:]).index_add(0, self.labels, values)

    def take(self, rows: Tensor, device: torch.device) -> "Labelling":
        """Return the labelling of `rows`, which must rise, on `device`."""
        names = ("labels", "known", "silent", "groups")
        columns: dict[str, Any] = {name: getattr(self, name)[rows].to(device) for name in names}
        return replace(self, web=int((rows < self.web).sum()), **columns)

    def counting_once(self, leaders: Tensor) -> "Labelling":
        """Return a copy that learns from one row of each burst, and keeps a burst in one fold.

        `leaders` [web] is the first row of each web row's burst. Reviewed rows still count.
        """
        silent, groups = self.silent.clone(), self.groups.clone()
        is_repeat = (leaders != torch.arange(self.web)) & (self.known[: self.web] == UNKNOWN)
        silent[: self.web] |= is_repeat
        groups[: self.web] = torch.where(is_repeat, groups[leaders], groups[: self.web])
        return replace(self, silent=silent, groups=groups)

    def folds(self, rng: np.random.Generator) -> Tensor:
        """Return each row's fold [N], stratified by class. Copies share a fold."""
        order = np.lexsort((rng.random(len(self.labels)), self.labels, self.is_web))
        folds = np.empty(len(order), np.int64)
        folds[order] = deal(self.groups.numpy()[order], FOLDS)
        return torch.from_numpy(folds)
