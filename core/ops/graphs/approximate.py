"""Approximate nearest neighbours, by an inverted file whose comparisons serve both sides.

Rows are clustered into cells, and each row probes the cells nearest to it. A library's index finds
j for i only if i probes j's cell. Here every row is also a query, so the pair is found as well if j
probes i's cell, and the same recall takes a quarter of the comparisons. They are matrix products in
low precision, after which the few candidates are ranked in float32.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from weakshot.core.ops.graphs.search import Neighbours, merge, offer, row_ids
from weakshot.core.ops.matmul import linear
from weakshot.core.rng import generator

RECALL = 0.957
"""The share of a sample's true neighbours that the probes must find. The sample's error is about
0.003, so the whole class gets 0.95."""
SAMPLE_ROWS = 512
CELLS_PER_ROOT = 4
"""Times √N. More cells save comparisons between rows, and cost more with the cells' centres."""
TRAINING_ROWS_PER_CELL, TRAINING_STEPS = 25, 4
MAX_PROBES, MAX_SHARE = 256, 0.3
"""Past either, exact search is better: it compares half of the N² pairs, in less memory."""
SPARE = 4
"""Candidates beyond k: one for the row itself, and some for those that rounding ranks too high."""
FIRST_PROBES = 3
BLOCK_PROBES = 1 << 24
"""The probes that are sorted by cell at once, at about 30 bytes each."""
TILE_ROWS = {"cpu": 1024, "cuda": 16_384}
INT8_DEVIATIONS = 4.0
"""The range of a rotated coordinate in int8. One value in 16,000 is clipped."""
_VNNI = torch.cpu._is_vnni_supported()


def search_approximately(x: Tensor, k: int) -> Neighbours | None:
    """Find most of the k nearest other rows of each unit row of x [N, D], which may be float16.

    The number of probes is chosen for RECALL on these very rows. Returns None if they have so
    little structure that `search` would be as fast.
    """
    rotation = torch.linalg.qr(
        torch.from_numpy(generator(0, "axes").normal(size=(x.shape[1],) * 2))
    )
    axes = rotation.Q.float().to(x.device)
    codes = _by_tile(x, lambda rows: _encode(linear(x[rows].float(), axes)))
    centres = _centres(codes, min(len(x), round(CELLS_PER_ROOT * math.sqrt(len(x)))))
    if (count := _probes_needed(codes, centres, k)) > MAX_PROBES:
        return None
    probes = _nearest(codes, centres, count)
    sizes, visits = (c.flatten().bincount(minlength=len(centres)) for c in (probes[:, 0], probes))
    if int((sizes * visits).sum()) > MAX_SHARE * len(x) ** 2:
        return None
    found, order = Neighbours.none(x, k + SPARE), probes[:, 0].argsort(stable=True).int()
    cells = order.split(sizes.tolist())
    # The nearest cells go first. They fill the lists well, so that few later pairs enter them.
    for probed in (probes[:, :FIRST_PROBES], probes[:, FIRST_PROBES:]):
        for block in order.split(max(1, BLOCK_PROBES // count)) if probed.numel() else ():
            _compare(codes, block, probed[block], cells, found)
    del codes, probes, probed
    # By cell, and few at a time, so that the rows' candidates stay in the cache.
    for rows in order.split(TILE_ROWS[x.device.type] // 32):
        found.index[rows], found.similarity[rows] = _ranked(x, rows, found.index[rows])
    return Neighbours(*(part[:, :k].contiguous() for part in found))


def _compare(
    codes: Tensor, rows: Tensor, probes: Tensor, cells: Sequence[Tensor], found: Neighbours
) -> None:
    """Offer the members of each row's `probes` [n, p] to that row, and the row to them."""
    probed, positions = probes.flatten().sort(stable=True)
    counts = probed.bincount(minlength=len(cells)).tolist()
    size = TILE_ROWS[codes.device.type]
    for cell, queries in zip(cells, rows[positions // probes.shape[1]].split(counts), strict=True):
        if len(cell) and len(queries):
            for members, some in product(cell.split(size), queries.split(size)):
                tile = _products(codes, some, codes, members)
                offer(tile, some, members, found, found, repeats=True)


def _by_tile(x: Tensor, work: Callable[[slice], Tensor]) -> Tensor:
    size = TILE_ROWS[x.device.type]
    return torch.cat([work(slice(start, start + size)) for start in range(0, len(x), size)])


def _encode(unit: Tensor) -> Tensor:
    """Round unit rows [n, D] to the type whose products are fastest on their device.

    After a random rotation all coordinates have one deviation, so one scale serves them in int8.
    """
    if unit.device.type != "cpu" or not _VNNI:
        return unit.half()
    scale = 127 * math.sqrt(unit.shape[1]) / INT8_DEVIATIONS
    return (unit * scale).round_().clamp_(-127, 127).to(torch.int8)


def _products(a: Tensor, rows: Tensor, b: Tensor, columns: Tensor) -> Tensor:
    """Return a[rows] @ b[columns]ᵀ of encoded rows, in float32 and up to a constant factor."""
    if a.dtype != torch.int8:
        a, b = a.index_select(0, rows), b.index_select(0, columns)
        return (a @ b.T).float() if a.is_cuda else a.float() @ b.float().T
    # oneDNN compiles a kernel for each new shape, so the shapes are rounded up.
    a = a.index_select(0, pad(rows, (0, -len(rows) % 64)))
    b = b.index_select(0, pad(columns, (0, -len(columns) % 32)))
    return torch._int_mm(a, b.T)[: len(rows), : len(columns)].float()


def _centres(codes: Tensor, count: int) -> Tensor:
    """Spherical k-means on a sample. Returns encoded centres [count, D], or 0 for empty cells."""
    sample = codes[_draw(codes, count * TRAINING_ROWS_PER_CELL, "cells")]
    centres, values = sample[:count], sample.float()
    for _ in range(TRAINING_STEPS):
        cells = _nearest(sample, centres, 1)[:, 0]
        centres = _encode(normalize(torch.zeros_like(values[:count]).index_add_(0, cells, values)))
    return centres


def _draw(x: Tensor, count: int, purpose: str) -> Tensor:
    rows = generator(0, purpose).choice(len(x), min(len(x), count), replace=False)
    return torch.from_numpy(rows).to(x.device)


def _nearest(codes: Tensor, among: Tensor, k: int) -> Tensor:
    """Return the k rows of `among` [M, D] that are nearest to each of [N, D], nearest first."""
    found, size = Neighbours.none(codes, k), TILE_ROWS[codes.device.type]
    for rows in row_ids(codes).split(size):
        for columns in row_ids(among).split(size):
            offer(_products(codes, rows, among, columns), rows, columns, found)
    return _by_tile(codes, lambda rows: merge([found.rows(rows)], k).index)


def _probes_needed(codes: Tensor, centres: Tensor, k: int) -> int:
    """Return the fewest probes that find a share RECALL of a sample's true neighbours."""
    sample, cells = _draw(codes, SAMPLE_ROWS, "recall"), row_ids(centres)
    theirs = _nearest(codes[sample], codes, min(k + 1, len(codes)))[:, 1:]
    of_sample, needed = _products(codes, sample, centres, cells), []

    def rank(scores: Tensor, other: Tensor) -> Tensor:
        return (scores >= scores.gather(1, other.argmax(1, keepdim=True))).sum(1)

    for column in theirs.T:
        of_neighbours = _products(codes, column, centres, cells)
        needed.append(rank(of_sample, of_neighbours).minimum(rank(of_neighbours, of_sample)))
    return math.ceil(torch.cat(needed).float().quantile(RECALL))


def _ranked(x: Tensor, rows: Tensor, index: Tensor) -> Neighbours:
    """Sort each of `rows`' candidates [n, k] by their true similarity, without the row itself."""
    candidates = x.index_select(0, index.clamp_min(0).flatten()).view(*index.shape, -1)
    similarity = (x[rows].float()[:, None] @ candidates.float().mT)[:, 0]
    similarity.masked_fill_((index < 0) | (index == rows[:, None]), -torch.inf)
    return merge([Neighbours(index, similarity)], index.shape[1])
