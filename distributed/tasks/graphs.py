"""Finding each web image's neighbours within its class, as tasks that write one file a class.

Small classes share a task. A class past EXACT_ROWS is one task of approximate search. Any other
class past BLOCK_ROWS is cut into row blocks: each pair of blocks is a task, and a last task merges
their lists.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement, pairwise
from typing import NamedTuple

import torch

from weakshot.core.ops.graphs.approximate import search_approximately
from weakshot.core.ops.graphs.search import Neighbours, merge, search, search_between
from weakshot.core.progress import Event, Listener
from weakshot.data_pipes.loader.features import CHUNK_ROWS, UnitRows
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.weights import load_tensors, save_tensors
from weakshot.distributed.runtime.devices import WorkerContext
from weakshot.distributed.tasks.per_class import batch_classes
from weakshot.distributed.workers.base import Workers

EXACT_ROWS = 100_000
"""Above this, the approximate search is more than twice as fast as the exact one."""
BLOCK_ROWS = 65_536
"""Search time grows with the square of a class's size, so a larger class is split among tasks."""


class _Pair(NamedTuple):
    first: range
    second: range
    images: int
    """Its share of its class's rows, for the progress bar."""


_Item = range | _Pair | list[range]
"""A class to search approximately, a pair of blocks, or some small classes."""


@dataclass(frozen=True)
class NeighbourFiles:
    """A folder with the neighbour lists of each class, which is named by its range of rows."""

    folder: Location

    def path(self, rows: range) -> Location:
        return self.folder / f"class-{rows.start}.safetensors"

    def part(self, rows: range, among: range) -> Location:
        """Return the temporary file for one block's neighbours `among` another block."""
        return self.folder / f"part-{rows.start}-{among.start}.safetensors"

    def read(self, rows: range, device: torch.device) -> Neighbours:
        """Load a class's lists [len(rows), k], whose indices count from its first row."""
        return _load(self.path(rows), device)


def find_neighbours(
    workers: Workers,
    features: UnitRows,
    classes: Sequence[range],
    k: int,
    files: NeighbourFiles,
    listener: Listener,
    *,
    exact: bool = True,
) -> None:
    """Find each row's k nearest neighbours within its class, and write them to `files`.

    `classes` holds each class's rows of `features`. Classes and pairs of blocks that an interrupted
    call finished are kept. Unless `exact`, a class past EXACT_ROWS is approximated.
    """
    present = set(files.folder.glob("*.safetensors"))
    missing = [rows for rows in classes if files.path(rows) not in present]
    rough = [] if exact else [rows for rows in missing if len(rows) > EXACT_ROWS]
    task = _Task(features, k, files)

    def pairs_of(huge: Iterable[range]) -> list[_Pair]:
        return [p for rows in huge for p in _pairs(rows) if files.part(*p[:2]) not in present]

    huge = [rows for rows in missing if len(rows) > BLOCK_ROWS and rows not in rough]
    small = [rows for rows in missing if len(rows) <= BLOCK_ROWS and rows not in rough]
    pairs, batches = pairs_of(huge), batch_classes(small, workers)
    left = sum(pair.images for pair in pairs) + sum(map(len, rough + small))
    listener(Event(sum(map(len, classes)) - left, earlier=True))
    items: list[_Item] = [*rough, *pairs, *batches]
    results = workers.map(task.search, sorted(items, key=_cost, reverse=True), listener)
    declined = [rows for rows in results if rows is not None]
    workers.map(task.search, pairs_of(declined), listener)
    workers.map(task.merge, huge + declined)
    for part in files.folder.glob("part-*"):
        part.unlink()


@dataclass(frozen=True)
class _Task:
    features: UnitRows
    k: int
    files: NeighbourFiles

    def search(self, item: _Item, worker: WorkerContext) -> range | None:
        """Write the item's lists. A class that approximation does not suit is returned instead."""
        device = worker.world.device
        if isinstance(item, range):
            chunks = _split(item, -(-len(item) // CHUNK_ROWS))
            halves = torch.cat([self.features.read(rows, device).half() for rows in chunks])
            if (lists := search_approximately(halves, self.k)) is None:
                return item
            _save(self.files.path(item), lists)
            worker.report(Event(len(item)))
            return None
        if isinstance(item, list):
            for rows in item:
                _save(self.files.path(rows), search(self.features.read(rows, device), self.k))
                worker.report(Event(len(rows)))
            return None
        first, second, images = item
        x = self.features.read(first, device)
        if first == second:
            found = search(x, self.k)
        else:
            found, mirrored = search_between(x, self.features.read(second, device), self.k)
            _save(self.files.part(second, first), mirrored)
        _save(self.files.part(first, second), found)  # Last, since it marks the pair as done.
        worker.report(Event(images))
        return None

    def merge(self, rows: range, worker: WorkerContext) -> None:
        blocks, device, merged = _blocks(rows), worker.world.device, []
        for block in blocks:
            best: list[Neighbours] = []
            for among in blocks:
                part = _load(self.files.part(block, among), device).shifted(
                    among.start - rows.start
                )
                best = [merge([*best, part], self.k)]
            merged += best
        _save(self.files.path(rows), Neighbours(*map(torch.cat, zip(*merged, strict=True))))


def _split(rows: range, count: int) -> list[range]:
    cuts = (rows.start + len(rows) * part // count for part in range(count + 1))
    return [range(start, stop) for start, stop in pairwise(cuts)]


def _blocks(rows: range) -> list[range]:
    return _split(rows, -(-len(rows) // BLOCK_ROWS))


def _pairs(rows: range) -> list[_Pair]:
    pairs = list(combinations_with_replacement(_blocks(rows), 2))
    shares = _split(rows, len(pairs))
    return [_Pair(*pair, len(share)) for pair, share in zip(pairs, shares, strict=True)]


def _cost(item: _Item) -> int:
    if isinstance(item, range):
        return len(item) * EXACT_ROWS
    if isinstance(item, list):
        return sum(len(rows) ** 2 for rows in item)
    return len(item.first) * len(item.second) * (1 if item.first == item.second else 2)


def _save(path: Location, found: Neighbours) -> None:
    save_tensors(path, found._asdict())


def _load(path: Location, device: torch.device) -> Neighbours:
    return Neighbours(**{name: tensor.to(device) for name, tensor in load_tensors(path).items()})
