"""The work of `auto` as tasks: fitting on one part, judging the others, and its graph evidence."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from weakshot.core.progress import Event
from weakshot.core.scoring.auto.components import Candidates
from weakshot.core.scoring.auto.decisions import Beliefs
from weakshot.core.scoring.auto.diagnoses import bursts, tight_clusters
from weakshot.core.scoring.auto.evidence.base import Evidence
from weakshot.core.scoring.auto.evidence.closeness import closeness
from weakshot.core.scoring.auto.model import Model, apply_auto, fit_auto
from weakshot.core.scoring.auto.rows import Labelling
from weakshot.data_pipes.loader.features import UnitRows
from weakshot.distributed.runtime.devices import WorkerContext
from weakshot.distributed.tasks.graphs import NeighbourFiles
from weakshot.distributed.tasks.per_class import batch_classes
from weakshot.distributed.tasks.rows import LocalRows, Selection, workers_for
from weakshot.distributed.workers.base import Workers

_CPU = torch.device("cpu")


class PartInputs(NamedTuple):
    """All that `auto` knows of one part's rows, on the CPU."""

    features: Selection
    data: Labelling
    folds: Tensor
    evidence: list[Evidence]
    owned: Tensor
    """A mask of the rows whose beliefs are wanted."""

    def on(self, device: torch.device) -> tuple[Labelling, Tensor, list[Evidence]]:
        rows = torch.arange(len(self.folds), device=_CPU)
        evidence = [kind.take(rows.to(device)) for kind in self.evidence]
        return self.data.take(rows, device), self.folds.to(device), evidence

    def of_owned(self, beliefs: Beliefs) -> Beliefs:
        return Beliefs(*(column.cpu()[self.owned] for column in beliefs))


class Fitted(NamedTuple):
    """What `fit_part` returns, on the CPU."""

    model: Model
    candidates: Candidates
    """Of all the part's rows."""
    beliefs: Beliefs
    """Of those that it owns."""
    findings: dict[str, float]


def fit_part(part: PartInputs, seed: int, worker: WorkerContext) -> Fitted:
    """Fit the model on the worker's device. Each pass reports all the part's rows."""
    rows, width = LocalRows(part.features, worker.report), len(part.features[0][0].centre)
    data, folds, evidence = part.on(worker.world.device)
    with _by_default(worker.world.device):
        model, candidates, posterior = fit_auto(rows, width, data, folds, evidence, seed)
    return Fitted(
        model.to(_CPU),
        Candidates(*(column.cpu() for column in candidates)),
        part.of_owned(Beliefs.of(candidates.classes, posterior)),
        {name: value for kind in evidence for name, value in kind.findings().items()},
    )


def judge_part(model: Model, part: PartInputs, worker: WorkerContext) -> Beliefs:
    """Return the model's beliefs about the rows that a part owns."""
    device = worker.world.device
    model, inputs = model.to(device), part.on(device)
    with _by_default(device):
        candidates, posterior = apply_auto(model, LocalRows(part.features), *inputs)
    worker.report(Event(int(part.owned.sum())))
    return part.of_owned(Beliefs.of(candidates.classes, posterior))


def _by_default(device: torch.device) -> AbstractContextManager[object]:
    """Make new tensors on `device`. The context slows every operator, so a CPU goes without."""
    return nullcontext() if device == _CPU else device


def find_bursts(workers: Workers, neighbours: NeighbourFiles, classes: Sequence[range]) -> Tensor:
    """Return the first row of each web row's burst, [web]."""
    batches, task = batch_classes(classes, workers), partial(_tight_clusters, neighbours)
    results = workers_for(workers, classes[-1].stop).map(task, batches)
    found = {rows: firsts for result in results for rows, firsts in result.items()}
    return bursts([found[rows] for rows in classes])


def _tight_clusters(
    neighbours: NeighbourFiles, classes: list[range], worker: WorkerContext
) -> dict[range, Tensor]:
    return {rows: tight_clusters(neighbours.read(rows, _CPU)) for rows in classes}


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
        results = workers_for(workers, web).map(self._of_classes, batches)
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
