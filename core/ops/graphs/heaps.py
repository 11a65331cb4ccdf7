"""Running top-k lists on a CPU. Each is a min-heap, so its first entry is the one to beat.

Few similarities beat it once a list has filled, so they are compared a vector at a time.
"""

import numpy as np
from numba import njit, prange

from weakshot.core.ops.simd import lanes_above, load, lowest_bit, match_threads

WIDTH = 32  # The values that the CPU kernels compare at once. A bit for each must fit an int64.


__all__ = ["match_threads", "offer_columns", "offer_rows"]


@njit(parallel=True, nogil=True, cache=True)
def offer_rows(
    tile: np.ndarray,
    lists: np.ndarray,
    ids: np.ndarray,
    index: np.ndarray,
    best: np.ndarray,
    repeats: bool,
) -> None:
    """Offer tile[i, j] to list `lists[i]`, as neighbour `ids[j]`."""
    rows, columns = tile.shape
    whole = columns - columns % WIDTH
    for row in prange(rows):
        i = np.int64(row)
        owner = lists[i]
        for start in range(0, whole, WIDTH):
            hits = lanes_above(load(tile, i * columns + start, WIDTH), best[owner, 0])
            while hits:
                j = start + lowest_bit(hits)
                hits &= hits - 1
                _push(index, best, owner, ids[j], tile[i, j], repeats)
        for j in range(whole, columns):
            _push(index, best, owner, ids[j], tile[i, j], repeats)


@njit(parallel=True, nogil=True, cache=True)
def offer_columns(
    tile: np.ndarray,
    lists: np.ndarray,
    ids: np.ndarray,
    index: np.ndarray,
    best: np.ndarray,
    repeats: bool,
) -> None:
    """Offer tile[i, j] to list `lists[j]`, as neighbour `ids[i]`."""
    rows, columns = tile.shape
    floors = best[:, 0][lists]
    for strip in prange(columns // WIDTH):
        start = np.int64(strip) * WIDTH
        for i in range(rows):
            hits = lanes_above(load(tile, i * columns + start, WIDTH), load(floors, start, WIDTH))
            while hits:
                j = start + lowest_bit(hits)
                hits &= hits - 1
                _push(index, best, lists[j], ids[i], tile[i, j], repeats)
                floors[j] = best[lists[j], 0]
    for i in range(rows):
        for j in range(columns - columns % WIDTH, columns):
            if tile[i, j] > floors[j]:
                _push(index, best, lists[j], ids[i], tile[i, j], repeats)
                floors[j] = best[lists[j], 0]


@njit(inline="always")
def _push(
    index: np.ndarray, best: np.ndarray, row: int, neighbour: int, value: float, repeats: bool
) -> None:
    """Insert a neighbour into a row's min-heap, in place of the worst, if it is better."""
    if value > best[row, 0] and not (repeats and _holds(index, row, neighbour)):
        # Unsigned indices spare Numba's check for negative ones.
        i, size, hole = np.uint64(row), np.uint64(best.shape[1]), np.uint64(0)
        child = one = np.uint64(1)
        while child < size:
            child += np.uint64(best[i, min(child + one, size - one)] < best[i, child])
            if best[i, child] >= value:
                break
            best[i, hole], index[i, hole] = best[i, child], index[i, child]
            hole, child = child, child + child + one
        best[i, hole], index[i, hole] = value, neighbour


@njit(inline="always")
def _holds(index: np.ndarray, row: int, neighbour: int) -> bool:
    matches = 0
    for position in range(index.shape[1]):  # Without an early exit, this loop is vectorised.
        matches += index[np.uint64(row), np.uint64(position)] == neighbour
    return matches > 0
