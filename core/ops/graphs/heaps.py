"""Running top-k lists on a CPU. Each is a min-heap, so its first entry is the one to beat.

Few similarities beat it once a list has filled, so they are compared a vector at a time.
"""

import numpy as np
from numba import njit, prange

from weakshot.core.ops.simd import lanes_above, load, lowest_bit, match_threads

WIDTH = 32  # The values that the CPU kernels compare at once. A bit for each must fit an int64.


__all__ = ["match_threads", "offer_columns", "offer_rows"]


@njit(parallel=True, nogil=True, cache=True)
def offer_rows(tile: np.ndarray, first: int, index: np.ndarray, best: np.ndarray) -> None:
    """Offer tile[i, j] to list i, as neighbour `first + j`."""
    rows, columns = tile.shape
    whole = columns - columns % WIDTH
    for row in prange(rows):
        i = np.int64(row)
        for start in range(0, whole, WIDTH):
            hits = lanes_above(load(tile, i * columns + start, WIDTH), best[i, 0])
            while hits:
                j = start + lowest_bit(hits)
                hits &= hits - 1
                _push(index, best, i, first + j, tile[i, j])
        for j in range(whole, columns):
            _push(index, best, i, first + j, tile[i, j])


@njit(parallel=True, nogil=True, cache=True)
def offer_columns(tile: np.ndarray, first: int, index: np.ndarray, best: np.ndarray) -> None:
    """Offer tile[i, j] to list j, as neighbour `first + i`."""
    rows, columns = tile.shape
    floors = best[:, 0].copy()
    for strip in prange(columns // WIDTH):
        start = np.int64(strip) * WIDTH
        for i in range(rows):
            hits = lanes_above(load(tile, i * columns + start, WIDTH), load(floors, start, WIDTH))
            while hits:
                j = start + lowest_bit(hits)
                hits &= hits - 1
                _push(index, best, j, first + i, tile[i, j])
                floors[j] = best[j, 0]
    for j in range(columns - columns % WIDTH, columns):
        for i in range(rows):
            _push(index, best, j, first + i, tile[i, j])


@njit(inline="always")
def _push(index: np.ndarray, best: np.ndarray, row: int, neighbour: int, value: float) -> None:
    """Insert a neighbour into a row's min-heap, in place of the worst, if it is better."""
    if value > best[row, 0]:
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
