"""The GCN's passes over a class's features on a CPU, each fused with the row-wise work around it.

BLAS libraries spend longer packing operands of 16 columns than multiplying them. Threads take
chunks of rows whose bounds depend on the class's size alone, so sums do not depend on the threads.
"""

import numpy as np
from numba import njit, prange

from weakshot.core.simd import LANES, add_scaled, load, store

HIDDEN = 16
_BLOCK_ROWS = 32
_SUMS = {"reassoc", "contract"}


@njit(parallel=True, nogil=True, cache=True)
def forward(
    x: np.ndarray,
    weights: np.ndarray,
    masks: np.ndarray,
    chosen: np.ndarray,
    cuts: np.ndarray,
    hidden: np.ndarray,
    column: np.ndarray,
) -> None:
    """hidden = relu(x Θ1 + bias) × masks[chosen], and column = hidden Θ2.

    `weights` [D + 2, 16] holds Θ1, its bias and Θ2.
    """
    for chunk in prange(len(cuts) - 1):
        rows = slice(cuts[chunk], cuts[chunk + 1])
        _forward(x[rows], weights, masks, chosen[rows], hidden[rows], column[rows])


@njit(parallel=True, nogil=True, cache=True)
def backward(
    x: np.ndarray,
    second: np.ndarray,
    hidden: np.ndarray,
    of_column: np.ndarray,
    cuts: np.ndarray,
    of_weights: np.ndarray,
) -> None:
    """Each chunk's gradient of `weights`. `second` is Θ2 times the value of a mask that keeps."""
    for chunk in prange(len(cuts) - 1):
        rows = slice(cuts[chunk], cuts[chunk + 1])
        _backward(x[rows], second, hidden[rows], of_column[rows], of_weights[chunk])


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
    x: np.ndarray,
    weights: np.ndarray,
    masks: np.ndarray,
    chosen: np.ndarray,
    hidden: np.ndarray,
    column: np.ndarray,
) -> None:
    width, zero = x.shape[1], x.dtype.type(0)
    hidden[:] = 0
    _add_product(x, width, 1, weights[:width], hidden)
    for row in range(len(x)):
        total = zero
        for h in range(HIDDEN):
            hidden[row, h] = max(hidden[row, h] + weights[width, h], zero) * masks[chosen[row], h]
            total += hidden[row, h] * weights[width + 1, h]
        column[row] = total


@njit(cache=True)
def _backward(
    x: np.ndarray, second: np.ndarray, hidden: np.ndarray, of_column: np.ndarray, out: np.ndarray
) -> None:
    width, slopes = x.shape[1], np.empty((_BLOCK_ROWS, HIDDEN), x.dtype)
    out[:] = 0
    for first in range(0, len(x), _BLOCK_ROWS):  # A block is read by columns, so it must be small.
        count = min(_BLOCK_ROWS, len(x) - first)
        for row in range(count):
            slope, active = of_column[first + row], hidden[first + row]
            for h in range(HIDDEN):
                slopes[row, h] = slope * second[h] * (active[h] > 0)
                out[width, h] += slopes[row, h]
                out[width + 1, h] += slope * active[h]
        _add_product(x[first : first + count], 1, width, slopes[:count], out[:width])


@njit(cache=True)
def _add_product(
    left: np.ndarray, down: int, across: int, right: np.ndarray, out: np.ndarray
) -> None:
    """out += L right, where L[i, k] is left.flat[i × down + k × across]. Eight rows at a time."""
    last = len(out) - 1
    for i in range(0, len(out), 8):
        # Rows past the end repeat the last one.
        r0, r1, r2, r3 = i, min(i + 1, last), min(i + 2, last), min(i + 3, last)
        r4, r5, r6, r7 = min(i + 4, last), min(i + 5, last), min(i + 6, last), min(i + 7, last)
        for h in range(0, HIDDEN, LANES):
            s0, s1 = load(out, r0 * HIDDEN + h, LANES), load(out, r1 * HIDDEN + h, LANES)
            s2, s3 = load(out, r2 * HIDDEN + h, LANES), load(out, r3 * HIDDEN + h, LANES)
            s4, s5 = load(out, r4 * HIDDEN + h, LANES), load(out, r5 * HIDDEN + h, LANES)
            s6, s7 = load(out, r6 * HIDDEN + h, LANES), load(out, r7 * HIDDEN + h, LANES)
            for k in range(len(right)):
                row, at = load(right, k * HIDDEN + h, LANES), k * across
                s0 = add_scaled(s0, left, r0 * down + at, row)
                s1 = add_scaled(s1, left, r1 * down + at, row)
                s2 = add_scaled(s2, left, r2 * down + at, row)
                s3 = add_scaled(s3, left, r3 * down + at, row)
                s4 = add_scaled(s4, left, r4 * down + at, row)
                s5 = add_scaled(s5, left, r5 * down + at, row)
                s6 = add_scaled(s6, left, r6 * down + at, row)
                s7 = add_scaled(s7, left, r7 * down + at, row)
            for offset, total in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
                store(out, min(i + offset, last) * HIDDEN + h, total)
