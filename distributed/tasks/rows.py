"""Passes over stored features, a chunk at a time: on one worker's device, or spread over all."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from weakshot.core.progress import Event, Listener, ignore
from weakshot.core.scoring.auto.rows import Work
from weakshot.data_pipes.loader.features import UnitRows
from weakshot.distributed.runtime.devices import WorkerContext
from weakshot.distributed.workers.base import Workers

CHUNK_ROWS = {"cpu": 4096, "cuda": 65_536}
MIN_TASK_ROWS = 50_000
"""The fewest rows worth a task. A smaller set is done in this process, sooner than on Ray."""

Selection = Sequence[tuple[UnitRows, range | np.ndarray]]
"""Some files, each with the rows to take from it. Those are numbered end to end."""


@dataclass(frozen=True)
class LocalRows:
    """Implements `auto`'s `Rows` in this process. The work runs on its columns' device."""

    selection: Selection
    listener: Listener = ignore

    def gather(self, work: Work, *columns: Tensor) -> list[Tensor]:
        """Run `work` on every chunk, and concatenate each of its outputs in row order."""
        return _joined(self._results(work, columns))

    def total(self, work: Work, *columns: Tensor) -> list[Tensor]:
        """Run `work` on every chunk, and sum each of its outputs over the chunks."""
        return _added(self._results(work, columns))

    def _results(self, work: Work, columns: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
        device, done = columns[0].device, 0
        for file, rows in self.selection:
            for start in range(0, len(rows), size := CHUNK_ROWS[device.type]):
                features = file.read(rows[start : start + size], device)
                yield work(features, *(column[done : done + len(features)] for column in columns))
                done += len(features)
                self.listener(Event(len(features)))


@dataclass(frozen=True)
class ShardedRows:
    """Implements `Rows` by splitting feature files among the workers. Results are on the CPU.

    `files` holds each file with its number of rows. Their rows are numbered end to end.
    """

    files: Sequence[tuple[UnitRows, int]]
    workers: Workers

    def gather(self, work: Work, *columns: Tensor) -> list[Tensor]:
        """Run `work` on every chunk, and concatenate each of its outputs in row order."""
        return _joined(self._map(partial(_over_chunks, work, False), columns))

    def total(self, work: Work, *columns: Tensor) -> list[Tensor]:
        """Run `work` on every chunk, and sum each of its outputs over the chunks."""
        return _added(self._map(partial(_over_chunks, work, True), columns))

    def _map(self, task: partial[list[Tensor]], columns: Sequence[Tensor]) -> list[list[Tensor]]:
        pieces, first = [], 0
        for features, count in self.files:
            parts = max(1, min(self.workers.count, count // MIN_TASK_ROWS))
            for start, stop in pairwise(count * part // parts for part in range(parts + 1)):
                # Pickling a view would send the whole tensor that it is a view of.
                cut = [column[first + start : first + stop].clone() for column in columns]
                pieces.append((LocalRows([(features, range(start, stop))]), cut))
            first += count
        return workers_for(self.workers, first).map(task, pieces)


def workers_for(workers: Workers, rows: int) -> Workers:
    """Return this process in place of `workers`, if there are too few rows to send to Ray."""
    return workers if rows >= MIN_TASK_ROWS else workers.in_process


def _over_chunks(
    work: Work, add: bool, piece: tuple[LocalRows, list[Tensor]], worker: WorkerContext
) -> list[Tensor]:
    rows, columns = piece
    results = (rows.total if add else rows.gather)(
        work, *(column.to(worker.world.device) for column in columns)
    )
    return [result.cpu() for result in results]


def _joined(results: Iterable[Sequence[Tensor]]) -> list[Tensor]:
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def _added(results: Iterable[Sequence[Tensor]]) -> list[Tensor]:
    return list(reduce(lambda a, b: [*map(Tensor.add_, a, b)], results))
