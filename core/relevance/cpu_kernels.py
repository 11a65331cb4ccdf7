"""The GCN's passes over a class's features on a CPU, each fused with the row-wise work around it.

BLAS libraries spend longer packing operands of 16 columns than multiplying them. Threads take
chunks of rows whose bounds depend on the class's size alone, so sums do not depend on the threads.
"""

import numpy as np
from numba import njit, prange

from weakshot.core.simd import LANES, add_scaled, load, prefetch, store, where_positive

HIDDEN = 16
STEP = 8
"""The rows of a chunk, and those of Θ1, come in multiples of this."""
_BLOCK_ROWS = 64
_SUMS = {"reassoc", "contract"}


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
    second: np.ndarray,
    cuts: np.ndarray,
    parts: np.ndarray,
) -> None:
    """Each chunk's part of theta's gradient. `second` is Θ2 times a kept unit's mask."""
    for chunk in prange(len(cuts) - 1):
        rows = slice(cuts[chunk], cuts[chunk + 1])
        _backward(smoothed[rows], hidden[rows], of_column[rows], second, parts[chunk])


@njit(parallel=True, nogil=True, cache=True, fastmath=_SUMS)
def group_sums(
    v: np.ndarray, shares: np.ndarray, groups: np.ndarray, cuts: np.ndarray, sums: np.ndarray
) -> None:
    """Each chunk's Σ shares_i v_i by group, as [chunks, T, D]."""
    for chunk in prange(len(cuts) - 1):
        own = sums[chunk]
        own[:] = 0
        for row in range(cuts[chunk], cuts[chunk + 1]):
            total, values, share = own[groups[row]], v[row], shares[row]
            for at in range(len(values)):
                total[at] += share * values[at]


@njit(parallel=True, nogil=True, cache=True, fastmath=_SUMS)
def group_dots(v: np.ndarray, vectors: np.ndarray, groups: np.ndarray, dots: np.ndarray) -> None:
    """v_i · vectors[groups_i]."""
    for row in prange(len(v)):
        values, vector = v[row], vectors[groups[row]]
        total = values[0] * vector[0]
        for at in range(np.uint64(1), np.uint64(len(values))):
            total += values[at] * vector[at]
        dots[row] = total


@njit(cache=True, fastmath=_SUMS)
def _forward(
    smoothed: np.ndarray,
    theta: np.ndarray,
    masks: np.ndarray,
    chosen: np.ndarray,
    hidden: np.ndarray,
    column: np.ndarray,
) -> None:
    bias, second, zero = theta[-2], theta[-1], hidden.dtype.type(0)
    for row in range(len(hidden)):
        store(hidden, row * HIDDEN, load(bias, 0, HIDDEN))
    _add_product(smoothed, smoothed.shape[1], 1, theta[:-2], hidden)
    for row in range(len(hidden)):
        total, mask = zero, np.uint64(chosen[row])
        for h in range(hidden.shape[1]):
            hidden[row, h] = max(hidden[row, h], zero) * masks[mask, h]
            total += hidden[row, h] * second[h]
        column[row] = total


@njit(cache=True)
def _backward(
    smoothed: np.ndarray,
    hidden: np.ndarray,
    of_column: np.ndarray,
    second: np.ndarray,
    out: np.ndarray,
) -> None:
    slopes, one = np.empty((_BLOCK_ROWS, HIDDEN), hidden.dtype), np.ones(1, hidden.dtype)
    out[:] = 0
    of_bias = of_second = zero = load(out, 0, HIDDEN)
    for first in range(0, len(hidden), _BLOCK_ROWS):  # A block is read by columns, so it is small.
        count = min(_BLOCK_ROWS, len(hidden) - first)
        for row in range(first, first + count):
            units = load(hidden, row * HIDDEN, HIDDEN)
            slope = add_scaled(zero, of_column, row, where_positive(units, load(second, 0, HIDDEN)))
            store(slopes, (row - first) * HIDDEN, slope)
            of_bias = add_scaled(of_bias, one, 0, slope)
            of_second = add_scaled(of_second, of_column, row, units)
        block = smoothed[first : first + count]
        _add_product(block, 1, smoothed.shape[1], slopes[:count], out[:-2])
    store(out[-2], 0, of_bias)
    store(out[-1], 0, of_second)


@njit(inline="always")
def _add_product(
    left: np.ndarray, down: int, across: int, right: np.ndarray, out: np.ndarray
) -> None:
    """out += L right, where L[i, k] is left.flat[i × down + k × across]. STEP rows at a time."""
    for i in range(0, len(out), STEP):
        # The hardware misses these strides, so fetch what follows as fast as this is used.
        ahead = STEP * down + len(right) * across + i * max(down, len(right))
        for h in range(0, HIDDEN, LANES):
            to = i * HIDDEN + h
            s0, s1 = load(out, to, LANES), load(out, to + HIDDEN, LANES)
            s2, s3 = load(out, to + 2 * HIDDEN, LANES), load(out, to + 3 * HIDDEN, LANES)
            s4, s5 = load(out, to + 4 * HIDDEN, LANES), load(out, to + 5 * HIDDEN, LANES)
            s6, s7 = load(out, to + 6 * HIDDEN, LANES), load(out, to + 7 * HIDDEN, LANES)
            for k in range(len(right)):
                row, at = load(right, k * HIDDEN + h, LANES), i * down + k * across
                prefetch(left, ahead + STEP * k)
                s0 = add_scaled(s0, left, at, row)
                s1 = add_scaled(s1, left, at + down, row)
                s2 = add_scaled(s2, left, at + 2 * down, row)
                s3 = add_scaled(s3, left, at + 3 * down, row)
                s4 = add_scaled(s4, left, at + 4 * down, row)
                s5 = add_scaled(s5, left, at + 5 * down, row)
                s6 = add_scaled(s6, left, at + 6 * down, row)
                s7 = add_scaled(s7, left, at + 7 * down, row)
            for offset, total in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
                store(out, to + offset * HIDDEN, total)
