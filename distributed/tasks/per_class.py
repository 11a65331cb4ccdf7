"""Spreading per-class work over the workers. Each task reads only its classes' rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from weakshot.core.ops.graphs.reciprocal import reciprocal_graph, with_clean
from weakshot.core.progress import Event, Listener
from weakshot.core.scoring.relevance.episodes import Episode
from weakshot.core.scoring.relevance.scorers import SCORERS, Options, relevance_of
from weakshot.data_pipes.loader.features import UnitRows
from weakshot.distributed.runtime.devices import WorkerContext
from weakshot.distributed.tasks.graphs import NeighbourFiles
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


UNJUDGED = 0.5
"""The relevance of every image of a class that has no clean image."""
BATCH_ROWS = {"cpu": 4096, "cuda": 1 << 20}  # On a CPU, a batch should stay in the cache.


@dataclass(frozen=True)
class RelevanceTask:
    method: str
    options: Options
    web: UnitRows
    clean: UnitRows
    shots: Mapping[range, range]
    """From a class's web rows to its clean rows."""
    neighbours: NeighbourFiles | None

    def __call__(self, classes: list[range], device: torch.device) -> list[np.ndarray]:
        values = {rows: torch.full((len(rows),), UNJUDGED) for rows in classes}
        judged = [rows for rows in classes if rows in self.shots]
        for batch in pack_rows(judged, BATCH_ROWS[device.type]):
            episodes = {rows: self._episode(rows, device) for rows in batch}
            # Ties would give copies of one image different neighbours, and so different scores.
            alike = {rows for rows, e in episodes.items() if torch.equal(e.web[:-1], e.web[1:])}
            if SCORERS[self.method].is_constant:
                alike = set()
            for method, chosen in (("similarity", alike), (self.method, set(batch) - alike)):
                if order := [rows for rows in batch if rows in chosen]:
                    found = relevance_of(method, [episodes[rows] for rows in order], self.options)
                    values |= zip(order, found, strict=True)
            for rows in alike:
                values[rows] = values[rows][:1].repeat(len(rows))
        return [values[rows].cpu().numpy() for rows in classes]

    def _episode(self, rows: range, device: torch.device) -> Episode:
        web, clean = self.web.read(rows, device), self.clean.read(self.shots[rows], device)
        if self.neighbours is None:
            return Episode(web, clean)
        found = with_clean(web, self.neighbours.read(rows, device), clean)
        return Episode(web, clean, reciprocal_graph(found))
