"""Exact nearest neighbours by inner product, a tile at a time.

Similarity is symmetric, so each tile is computed once and serves both its rows and its columns.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from weakshot.core.ops.matmul import linear

TILE = {"cpu": 512, "cuda": 16_384}  # On a CPU, a tile stays in the L2 cache until it is scanned.
GROUP = 8  # The columns that `_contenders` reduces to one maximum before its top-k.


class Neighbours(NamedTuple):
    """Each row's k nearest other rows, nearest first. Where there are fewer, -1 and -inf pad."""

    index: Tensor  # type: ignore[assignment]
    """[N, k] in int32."""
    similarity: Tensor
    """[N, k]: the inner product with each of those rows."""

    @classmethod
    def none(cls, rows: Tensor, k: int) -> "Neighbours":
        """Return lists that hold only padding, one for each of `rows`."""
        index = torch.full((len(rows), k), -1, dtype=torch.int32, device=rows.device)
        return cls(index, rows.new_full((len(rows), k), -torch.inf))

    def rows(self, rows: slice) -> "Neighbours":
        return Neighbours(self.index[rows], self.similarity[rows])

    def shifted(self, by: int) -> "Neighbours":
        """Add `by` to every index but the padding, for rows that lie at an offset."""
        return Neighbours(torch.where(self.index < 0, -1, self.index + by), self.similarity)


def search(x: Tensor, k: int) -> Neighbours:
    """Find the k nearest other rows of each row of x [N, D].

    A row is excluded from its own list by its index. Dropping the best match instead would fail
    where rows are duplicated.
    """
    found = Neighbours.none(x, k)
    tiles = list(_tiles(x))
    for number, rows in enumerate(tiles):
        within = linear(x[rows], x[rows]).fill_diagonal_(-torch.inf)
        _offer(within, found.rows(rows), rows.start, None, 0)
        for columns in tiles[:number]:
            tile = linear(x[rows], x[columns])
            _offer(tile, found.rows(rows), columns.start, found.rows(columns), rows.start)
    return merge([found], k)  # This sorts the lists, which the CPU kernels keep as heaps.


def search_between(x: Tensor, y: Tensor, k: int) -> tuple[Neighbours, Neighbours]:
    """For x [N, D] and y [M, D], find x's neighbours in y [N, k] and y's in x [M, k]."""
    of_x, of_y = Neighbours.none(x, k), Neighbours.none(y, k)
    for rows in _tiles(x):
        for columns in _tiles(y):
            tile = linear(x[rows], y[columns])
            _offer(tile, of_x.rows(rows), columns.start, of_y.rows(columns), rows.start)
    return merge([of_x], k), merge([of_y], k)


def merge(candidates: Sequence[Neighbours], k: int) -> Neighbours:
    """Keep the best k, sorted, of several lists for the same rows.

    The lists must have no neighbour in common, since repeats are not removed.
    """
    similarity, positions = torch.cat([part.similarity for part in candidates], dim=1).topk(k)
    index = torch.cat([part.index for part in candidates], dim=1).gather(1, positions)
    return Neighbours(index.masked_fill_(similarity == -torch.inf, -1), similarity)


def _tiles(x: Tensor) -> Iterator[slice]:
    size = TILE[x.device.type]
    return (slice(start, start + size) for start in range(0, len(x), size))


def _offer(
    tile: Tensor, of_rows: Neighbours, column: int, of_columns: Neighbours | None, row: int
) -> None:
    """Update neighbour lists in place from one tile of similarities.

    `of_rows` are the lists of the tile's rows, and `of_columns` those of its columns. `column` and
    `row` are the indices of its first column and its first row.
    """
    offer = _offer_by_heap if tile.device.type == "cpu" else _offer_by_topk
    offer(tile, of_rows, column, of_columns, row)


def _offer_by_heap(
    tile: Tensor, of_rows: Neighbours, column: int, of_columns: Neighbours | None, row: int
) -> None:
    from weakshot.core.ops.graphs import heaps  # A GPU has no need of Numba.

    heaps.match_threads()
    heaps.offer_rows(tile.numpy(), column, of_rows.index.numpy(), of_rows.similarity.numpy())
    if of_columns is not None:
        heaps.offer_columns(
            tile.numpy(), row, of_columns.index.numpy(), of_columns.similarity.numpy()
        )


def _offer_by_topk(
    tile: Tensor, of_rows: Neighbours, column: int, of_columns: Neighbours | None, row: int
) -> None:
    for values, found, first in ((tile, of_rows, column), (tile.T, of_columns, row)):
        if found is not None:
            k = found.index.shape[1]
            similarity, index = _contenders(values, k)
            best = merge([found, Neighbours(index.int() + first, similarity)], k)
            found.index.copy_(best.index)
            found.similarity.copy_(best.similarity)


def _contenders(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Some of each row's values, among them its best k, and their columns.

    The best k lie in the k groups with the greatest maxima. Those take one pass over the tile,
    where top-k takes several, and a copy if the tile is transposed.
    """
    groups, columns = values.shape[1] // GROUP, torch.arange(values.shape[1], device=values.device)
    if groups < 2 * k:
        return values, columns.expand_as(values)
    grouped = groups * GROUP
    best = values[:, :grouped].unflatten(1, (GROUP, groups)).amax(1).topk(k, sorted=False).indices
    members = (best[:, None] + columns[:grouped:groups, None]).flatten(1)
    index = torch.cat([members, columns[grouped:].expand(len(values), -1)], dim=1)
    return values.gather(1, index), index
