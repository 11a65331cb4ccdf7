"""Spreading a per-class scorer over the workers."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from weakshot.distributed.place import Event, Listener, Place
from weakshot.distributed.workers import Workers

TASK_ROWS = 16_384

Scorer = Callable[[list[range], torch.device], list[np.ndarray]]
"""Given some classes' rows, it reads their features itself and returns a value per row."""


def map_classes(
    workers: Workers, scorer: Scorer, classes: Sequence[range], listener: Listener
) -> np.ndarray:
    """Score every class, the largest first, with small ones packed into shared tasks."""
    tasks: list[list[range]] = []
    room = 0
    for rows in sorted(classes, key=len, reverse=True):
        if len(rows) > room:
            tasks.append([])
            room = TASK_ROWS
        tasks[-1].append(rows)
        room -= len(rows)
    values = np.empty(sum(map(len, classes)), np.float32)
    results = workers.map(partial(_score, scorer), tasks, listener)
    for task, result in zip(tasks, results, strict=True):
        for rows, own in zip(task, result, strict=True):
            values[rows.start : rows.stop] = own
    return values


def _score(scorer: Scorer, classes: list[range], place: Place) -> list[np.ndarray]:
    values = scorer(classes, place.peers.device)
    place.report(Event(sum(map(len, classes))))
    return values
