"""Batches of small tasks, for the methods that learn from episodes or from bags."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from weakshot.core.rng import generator

WAYS, SHOTS = 5, 5


class Layout(NamedTuple):
    """A batch is [tasks, ways, images] rows, and each task has distinct classes."""

    tasks: int
    ways: int
    images: int


class Episodes:
    """Samples batches in a `Layout`. Small classes repeat rows, and few classes are repeated."""

    streams = False

    def __init__(self, class_rows: Sequence[np.ndarray], layout: Layout, seed: int) -> None:
        self._members, self._layout, self._seed = class_rows, layout, seed
        self.size, self.count = int(np.prod(layout)), sum(map(len, class_rows))

    def rows(self, step: int) -> np.ndarray:
        rng, (tasks, ways, images) = generator(self._seed, "episodes", step), self._layout

        def draw(count: int, wanted: int) -> np.ndarray:
            return np.resize(rng.choice(count, min(count, wanted), replace=False), wanted)

        chosen = (self._members[n] for _ in range(tasks) for n in draw(len(self._members), ways))
        return np.concatenate([members[draw(len(members), images)] for members in chosen])


def few_shot_layout(shots: int = SHOTS, queries: int = SHOTS, tasks: int = 2) -> Layout:
    """Return the layout of `tasks` tasks, with `shots` and then `queries` images of each class."""
    return Layout(tasks, WAYS, shots + queries)


def split(x: Tensor, layout: Layout, shots: int = SHOTS) -> tuple[Tensor, Tensor]:
    """[B, D] -> the support, [tasks, ways, shots, D], and the queries, [tasks, Q, D], by way."""
    x = x.view(*layout, -1)
    return x[:, :, :shots], x[:, :, shots:].flatten(1, 2)


def query_loss(logits: Tensor) -> Tensor:
    """Return the cross-entropy of logits [tasks, Q, ways], whose queries are ordered by way."""
    tasks, queries, ways = logits.shape
    labels = torch.arange(queries, device=logits.device) // (queries // ways)
    return cross_entropy(logits.flatten(0, 1), labels.repeat(tasks))


def class_means(x: Tensor, class_rows: Sequence[np.ndarray]) -> Tensor:
    """Return the mean [C, D] of each class's rows of `x` [N, D]."""
    return torch.stack([x[rows].mean(0) for rows in class_rows])
