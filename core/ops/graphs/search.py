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
        dtype = torch.promote_types(rows.dtype, torch.float32)
        return cls(index, rows.new_full((len(rows), k), -torch.inf, dtype=dtype))

    def rows(self, rows: slice | Tensor) -> "Neighbours":
        return Neighbours(self.index[rows], self.similarity[rows])

    def shifted(self, by: int) -> "Neighbours":
        """Add `by` to every index but the padding, for rows that lie at an offset."""
        return Neighbours(torch.where(self.index < 0, -1, self.index + by), self.similarity)


def search(x: Tensor, k: int) -> Neighbours:
    """Find the k nearest other rows of each row of x [N, D].

    A row is excluded from its own list by its index. Dropping the best match instead would fail
    where rows are duplicated.
    """
    found, ids = Neighbours.none(x, k), row_ids(x)
    tiles = list(_tiles(x))
    for number, rows in enumerate(tiles):
        within = linear(x[rows], x[rows]).fill_diagonal_(-torch.inf)
        offer(within, ids[rows], ids[rows], found)
        for columns in tiles[:number]:
            tile = linear(x[rows], x[columns])
            offer(tile, ids[rows], ids[columns], found, found)
    return merge([found], k)  # This sorts the lists, which the CPU kernels keep as heaps.


def search_between(x: Tensor, y: Tensor, k: int) -> tuple[Neighbours, Neighbours]:
    """For x [N, D] and y [M, D], find x's neighbours in y [N, k] and y's in x [M, k]."""
    of_x, of_y = Neighbours.none(x, k), Neighbours.none(y, k)
    x_ids, y_ids = row_ids(x), row_ids(y)
    for rows in _tiles(x):
        for columns in _tiles(y):
            tile = linear(x[rows], y[columns])
            offer(tile, x_ids[rows], y_ids[columns], of_x, of_y)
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


def row_ids(x: Tensor) -> Tensor:
    """Return the numbers [N] of x's rows, in the int32 that neighbour lists hold."""
    return torch.arange(len(x), dtype=torch.int32, device=x.device)


def offer(
    tile: Tensor,
    rows: Tensor,
    columns: Tensor,
    of_rows: Neighbours,
    of_columns: Neighbours | None = None,
    *,
    repeats: bool = False,
) -> None:
    """Update neighbour lists in place from one tile of similarities. `merge` sorts them later.

    `rows` and `columns` are the distinct numbers of the tile's rows and columns. Each names a list
    in its own side's `Neighbours`, and a neighbour in the other side's. `repeats` says that a list
    may already hold a neighbour that it is offered.
    """
    update = _offer_by_heap if tile.device.type == "cpu" else _offer_by_topk
    update(tile, 1, rows, columns, of_rows, repeats)
    if of_columns is not None:
        update(tile, 0, columns, rows, of_columns, repeats)


def _offer_by_heap(
    tile: Tensor, dim: int, lists: Tensor, ids: Tensor, found: Neighbours, repeats: bool
) -> None:
    from weakshot.core.ops.graphs import heaps  # A GPU has no need of Numba.

    heaps.match_threads()
    kernel = heaps.offer_rows if dim else heaps.offer_columns
    kernel(*(tensor.numpy() for tensor in (tile, lists, ids, *found)), repeats)


def _offer_by_topk(
    tile: Tensor, dim: int, lists: Tensor, ids: Tensor, found: Neighbours, repeats: bool
) -> None:
    k = found.index.shape[1]
    similarity, positions = _contenders(tile if dim else tile.T, k)
    held, index = found.rows(lists), ids[positions]
    if repeats:
        known = held.index.sort().values
        at = torch.searchsorted(known, index.contiguous()).clamp_max(k - 1)
        similarity = similarity.masked_fill(known.gather(1, at) == index, -torch.inf)
    found.index[lists], found.similarity[lists] = merge([held, Neighbours(index, similarity)], k)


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
