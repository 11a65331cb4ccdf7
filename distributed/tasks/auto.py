"""The passes of `auto` as tasks, each of which reads only its own rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from weakshot.core.progress import Event, Listener
from weakshot.core.scoring.auto.evidence.closeness import closeness
from weakshot.core.scoring.auto.rows import Work
from weakshot.data_pipes.loader.features import UnitRows
from weakshot.distributed.runtime.devices import WorkerContext
from weakshot.distributed.tasks.graphs import NeighbourFiles
from weakshot.distributed.tasks.per_class import batch_classes
from weakshot.distributed.workers.base import Workers

CHUNK_ROWS = {"cpu": 4096, "cuda": 65_536}
MIN_TASK_ROWS = 50_000
"""The fewest rows worth a task. A smaller set is done in this process, sooner than on Ray."""


class _Piece(NamedTuple):
    features: UnitRows
    rows: range
    columns: list[Tensor]


@dataclass(frozen=True)
class ShardedRows:
    """Implements `auto`'s `Rows` by splitting feature files among the workers.

    `files` holds each file with its number of rows. Their rows are numbered end to end.
    """

    files: Sequence[tuple[UnitRows, int]]
    workers: Workers
    listener: Listener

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
                piece_columns = [column[first + start : first + stop] for column in columns]
                # Pickling a view would send the whole tensor that it is a view of.
                piece_columns = (
                    [column.clone() for column in piece_columns]
                    if parts > 1 or first
                    else piece_columns
                )
                pieces.append(_Piece(features, range(start, stop), piece_columns))
            first += count
        workers = self.workers if first >= MIN_TASK_ROWS else self.workers.in_process
        return workers.map(task, pieces, self.listener)


def _over_chunks(work: Work, add: bool, piece: _Piece, worker: WorkerContext) -> list[Tensor]:
    device = worker.world.device

    def result(start: int) -> Sequence[Tensor]:
        chunk = slice(start, start + CHUNK_ROWS[device.type])
        features = piece.features.read(piece.rows[chunk], device)
        found = work(features, *(column[chunk].to(device) for column in piece.columns))
        worker.report(Event(len(features)))
        return found

    results = map(result, range(0, len(piece.rows), CHUNK_ROWS[device.type]))
    return [part.cpu() for part in (_added if add else _joined)(results)]


def _joined(results: Iterable[Sequence[Tensor]]) -> list[Tensor]:
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def _added(results: Iterable[Sequence[Tensor]]) -> list[Tensor]:
    return list(reduce(lambda a, b: [*map(Tensor.add_, a, b)], results))


@dataclass(frozen=True)
class ClosenessTask:
    """Computes `closeness` for each class that has shots."""

    web: UnitRows
    clean: UnitRows | None
    shots: Mapping[range, tuple[Tensor, Tensor]]
    """From a class's web rows to the numbers of its clean rows and of its verified web rows."""
    neighbours: NeighbourFiles

    def spread(self, workers: Workers, web: int, total: int) -> Tensor:
        """Run on the workers, and return the closeness [total] of the rows [web; clean].

        `web` is the number of web rows. Classes without shots get NaN.
        """
        values, batches = torch.full((total,), torch.nan), batch_classes([*self.shots], workers)
        workers = workers if web >= MIN_TASK_ROWS else workers.in_process
        results = workers.map(self._of_classes, batches)
        for batch, result in zip(batches, results, strict=True):
            for rows, class_values in zip(batch, result, strict=True):
                values[rows.start : rows.stop] = class_values[: len(rows)]
                values[web + self.shots[rows][0]] = class_values[len(rows) :]
        return values

    def _of_classes(self, classes: list[range], worker: WorkerContext) -> list[Tensor]:
        return [self._of_class(rows, worker.world.device).cpu() for rows in classes]

    def _of_class(self, rows: range, device: torch.device) -> Tensor:
        web, (numbers, verified) = self.web.read(rows, device), self.shots[rows]
        clean = web[:0]
        if self.clean and len(numbers):
            span = range(int(numbers[0]), int(numbers[-1]) + 1)
            clean = self.clean.read(span, device)[numbers - span.start]
        marked = torch.zeros(len(rows), dtype=torch.bool).index_fill_(
            0, verified - rows.start, True
        )
        return closeness(web, self.neighbours.read(rows, device), clean, marked.to(device))
