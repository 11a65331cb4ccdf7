"""Spreading per-class work over the workers."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from weakshot.core.progress import Event, Listener
from weakshot.distributed.runtime.devices import WorkerContext
from weakshot.distributed.workers.base import Workers

MAX_TASK_ROWS = 1 << 20
MIN_TASK_ROWS = 4096
TASKS_PER_WORKER = 16

Scorer = Callable[[list[range], torch.device], list[np.ndarray]]
"""Given some classes' rows, it reads their features itself and returns a value per row."""


def pack_rows(classes: Sequence[range], maximum: int) -> list[list[range]]:
    """The largest classes first, with small ones packed together up to `maximum` rows."""
    packs: list[list[range]] = []
    room = 0
    for rows in sorted(classes, key=len, reverse=True):
        if len(rows) > room:
            packs.append([])
            room = maximum
        packs[-1].append(rows)
        room -= len(rows)
    return packs


def pack_classes(classes: Sequence[range], workers: Workers) -> list[list[range]]:
    """Tasks that are small enough to even out the workers' loads, and large enough to batch."""
    share = sum(map(len, classes)) // (TASKS_PER_WORKER * workers.count)
    return pack_rows(classes, min(MAX_TASK_ROWS, max(MIN_TASK_ROWS, share)))


def map_classes(
    workers: Workers, scorer: Scorer, classes: Sequence[range], listener: Listener
) -> np.ndarray:
    """A value for every row of every class."""
    tasks = pack_classes(classes, workers)
    values = np.empty(sum(map(len, classes)), np.float32)
    results = workers.map(partial(_score, scorer), tasks, listener)
    for task, result in zip(tasks, results, strict=True):
        for rows, class_values in zip(task, result, strict=True):
            values[rows.start : rows.stop] = class_values
    return values


def _score(scorer: Scorer, classes: list[range], worker: WorkerContext) -> list[np.ndarray]:
    values = scorer(classes, worker.world.device)
    worker.report(Event(sum(map(len, classes))))
    return values
