"""The GCN's passes over a class's features on a CPU, each fused with the row-wise work around it.

BLAS libraries spend longer packing operands of 16 columns than multiplying them. Threads take
chunks of rows whose bounds depend on the class's size alone, so sums do not depend on the threads.
"""

import numpy as np
from numba import njit, prange

from weakshot.core.ops.simd import (
    LANES,
    add_outer,
    add_scaled,
    lane_sum,
    lanes_above,
    load,
    lowest_bit,
    prefetch,
    store,
    times,
    where_positive,
)

HIDDEN = 16  # The GCN's hidden width, as in Iscen et al.
STRIP = 8 * LANES
"""The sums that are kept in registers. The backward pass takes columns in multiples of this."""
STEP = STRIP // HIDDEN
"""The rows of a chunk come in multiples of this."""
LINE = 16
"""The float32 values in a cache line."""
_BLOCK_ROWS = 64  # A bit for each in an int64.
_SUMS = {"reassoc", "contract"}  # The fastmath flags that vectorise sums but still respect NaNs.


@njit(parallel=True, nogil=True, cache=True)
def forward(
    smoothed: np.ndarray,
    theta: np.ndarray,
    masks: np.ndarray,
    chosen: np.ndarray,
    cuts: np.ndarray,
    hidden: np.ndarray,
    column: np.ndarray,
) -> None:
    """hidden = relu(ÃV Θ1 + bias) × masks[chosen], and column = hidden Θ2.

    `theta` [D + 2, 16] holds Θ1, the bias and Θ2. `smoothed` is ÃV, and may have spare columns.
    """
    for chunk in prange(len(cuts) - 1):
        rows = slice(cuts[chunk], cuts[chunk + 1])
        _forward(smoothed[rows], theta, masks, chosen[rows], hidden[rows], column[rows])


@njit(parallel=True, nogil=True, cache=True)
def backward(
    smoothed: np.ndarray,
    hidden: np.ndarray,
    of_column: np.ndarray,
    cuts: np.ndarray,
    wide: np.ndarray,
    narrow: np.ndarray,
) -> None:
    """Compute each chunk's part of the parameters' gradients, into `wide` and `narrow`.

    For each hidden unit, it sums `of_column` times some value over the rows where the unit is
    active. That value is the row of ÃV for `wide` [chunks, 16, D], and 1 and `hidden` for `narrow`
    [chunks, 2, 16]. They lead to the gradients of Θ1, its bias and Θ2.

    ReLU and dropout leave about 30% of the units active, so this skips most of a dense product.
    """
    for chunk in prange(len(cuts) - 1):
        rows = slice(cuts[chunk], cuts[chunk + 1])
        _backward(smoothed[rows], hidden[rows], of_column[rows], wide[chunk], narrow[chunk])


@njit(parallel=True, nogil=True, cache=True, fastmath=_SUMS)
def group_sums(
    v: np.ndarray, shares: np.ndarray, groups: np.ndarray, cuts: np.ndarray, sums: np.ndarray
) -> None:
    """Write each chunk's Σ shares_i v_i for each of T groups into `sums` [chunks, T, D]."""
    for chunk in prange(len(cuts) - 1):
        partial_sums = sums[chunk]
        partial_sums[:] = 0
        for row in range(cuts[chunk], cuts[chunk + 1]):
            total, values, share = partial_sums[groups[row]], v[row], shares[row]
            for at in range(len(values)):
                total[at] += share * values[at]


@njit(parallel=True, nogil=True, cache=True, fastmath=_SUMS)
def group_dots(v: np.ndarray, vectors: np.ndarray, groups: np.ndarray, dots: np.ndarray) -> None:
    """Write v_i · vectors[groups_i] into dots[i], for v [N, D] and vectors [T, D]."""
    for row in prange(len(v)):
        values, vector = v[row], vectors[groups[row]]
        total = values[0] * vector[0]
        for at in range(np.uint64(1), np.uint64(len(values))):
            total += values[at] * vector[at]
        dots[row] = total


@njit(cache=True)
def _forward(
    smoothed: np.ndarray,
    theta: np.ndarray,
    masks: np.ndarray,
    chosen: np.ndarray,
    hidden: np.ndarray,
    column: np.ndarray,
) -> None:
    stride, bias, second = smoothed.shape[1], load(theta[-2], 0, HIDDEN), load(theta[-1], 0, HIDDEN)
    for first in range(0, len(hidden), STEP):
        for row in range(first, first + STEP):
            store(hidden, row * HIDDEN, bias)
        sums, at = load(hidden, first * HIDDEN, STRIP), first * stride
        for k in range(len(theta) - 2):
            # The hardware misses these strides, so fetch what follows as fast as this is used.
            prefetch(smoothed, at + STEP * (stride + k))
            sums = add_outer(sums, smoothed, at + k, stride, load(theta, k * HIDDEN, HIDDEN))
        store(hidden, first * HIDDEN, sums)
        for row in range(first, first + STEP):
            units = load(hidden, row * HIDDEN, HIDDEN)
            units = times(units, where_positive(units, load(masks, chosen[row] * HIDDEN, HIDDEN)))
            store(hidden, row * HIDDEN, units)
            column[row] = lane_sum(times(units, second))


@njit(cache=True)
def _backward(
    smoothed: np.ndarray,
    hidden: np.ndarray,
    of_column: np.ndarray,
    wide: np.ndarray,
    narrow: np.ndarray,
) -> None:
    wide[:], narrow[:] = 0, 0
    ones, rows_of = load(np.ones(HIDDEN, hidden.dtype), 0, HIDDEN), np.empty(HIDDEN, np.int64)
    of_bias = of_second = load(narrow, 0, HIDDEN)
    for first in range(0, len(hidden), _BLOCK_ROWS):
        rows_of[:] = 0
        for row in range(first, min(first + _BLOCK_ROWS, len(hidden))):
            units = load(hidden, row * HIDDEN, HIDDEN)
            of_bias = add_scaled(of_bias, of_column, row, where_positive(units, ones))
            of_second = add_scaled(of_second, of_column, row, units)
            active = lanes_above(units, hidden.dtype.type(0))
            for h in range(HIDDEN):
                rows_of[h] |= (active >> h & 1) << (row - first)
        _add_rows(smoothed[first:], of_column[first:], rows_of, wide)
    store(narrow[0], 0, of_bias)
    store(narrow[1], 0, of_second)


@njit(inline="always")
def _add_rows(x: np.ndarray, scales: np.ndarray, rows_of: np.ndarray, out: np.ndarray) -> None:
    """out[h] += scales[i] x[i], for each bit i of rows_of[h]. A strip stays in the L1 cache."""
    stride, width = x.shape[1], out.shape[1]
    ahead = _BLOCK_ROWS * stride
    for start in range(0, width, STRIP):
        for h in range(HIDDEN):
            total, rows = load(out, h * width + start, STRIP), rows_of[h]
            while rows:
                row, rows = lowest_bit(rows), rows & (rows - 1)
                total = add_scaled(total, scales, row, load(x, row * stride + start, STRIP))
                for _ in range(STRIP // 64):  # At a quarter active, this fetches the next block.
                    prefetch(x, ahead)
                    ahead += LINE
            store(out, h * width + start, total)
