"""The GCN's passes over a class's features on a CPU, each fused with the row-wise work around it.

Multiplying by Ã in every step costs less than reading a second matrix, ÃV, from memory would.
BLAS libraries spend longer packing operands of 16 columns than multiplying them. Threads take
chunks of rows whose bounds depend on the class's size alone, so sums do not depend on the threads.
"""

import numpy as np
from numba import njit, prange

from weakshot.core.simd import LANES, add_scaled, load, store

HIDDEN = 16
_BLOCK_ROWS = 128
_SUMS = {"reassoc", "contract"}


Sparse = tuple[np.ndarray, np.ndarray, np.ndarray]
"""A as CSR: where each row starts, the columns and the values."""


@njit(parallel=True, nogil=True, cache=True)
def project(v: np.ndarray, first: np.ndarray, cuts: np.ndarray, out: np.ndarray) -> None:
    """out = V Θ1."""
    for chunk in prange(len(cuts) - 1):
        rows = slice(cuts[chunk], cuts[chunk + 1])
        _project(v[rows], first, out[rows])


@njit(parallel=True, nogil=True, cache=True, fastmath=_SUMS)
def activate(
    projected: np.ndarray,
    graph: Sparse,
    inverse_degree: np.ndarray,
    rest: np.ndarray,
    masks: np.ndarray,
    chosen: np.ndarray,
    hidden: np.ndarray,
    column: np.ndarray,
) -> None:
    """hidden = relu(Ã projected + bias) × masks[chosen], and column = hidden Θ2.

    `rest` [2, 16] holds the bias and Θ2.
    """
    starts, columns, values = graph
    for row in prange(len(projected)):
        _with_neighbours(projected, starts, columns, values, np.int64(row), hidden, np.int64(row))
        total = zero = hidden.dtype.type(0)
        for h in range(HIDDEN):
            unit = (
                max(hidden[row, h] * inverse_degree[row] + rest[0, h], zero) * masks[chosen[row], h]
            )
            hidden[row, h] = unit
            total += unit * rest[1, h]
        column[row] = total


@njit(nogil=True, cache=True)
def deactivate(
    hidden: np.ndarray, of_column: np.ndarray, inverse_degree: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Return the gradients of the bias and Θ2, and turn `hidden` into D⁻¹ times its input's.

    `second` is Θ2 times the value of a mask that keeps.
    """
    of_rest = np.zeros((2, HIDDEN), hidden.dtype)
    for row in range(len(hidden)):
        for h in range(HIDDEN):
            slope = of_column[row] * second[h] * (hidden[row, h] > 0)
            of_rest[0, h] += slope
            of_rest[1, h] += of_column[row] * hidden[row, h]
            hidden[row, h] = slope * inverse_degree[row]
    return of_rest


@njit(parallel=True, nogil=True, cache=True)
def project_back(
    v: np.ndarray, slopes: np.ndarray, graph: Sparse, cuts: np.ndarray, out: np.ndarray
) -> None:
    """Each chunk's part of Vᵀ (A + I) slopes, the gradient of Θ1."""
    starts, columns, values = graph
    for chunk in prange(len(cuts) - 1):
        _project_back(v, slopes, starts, columns, values, cuts[chunk], cuts[chunk + 1], out[chunk])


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


@njit(cache=True)
def _project(v: np.ndarray, first: np.ndarray, out: np.ndarray) -> None:
    out[:] = 0
    _add_product(v, v.shape[1], 1, first, out)


@njit(cache=True)
def _project_back(
    v: np.ndarray,
    slopes: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    start: int,
    stop: int,
    out: np.ndarray,
) -> None:
    block = np.empty((_BLOCK_ROWS, HIDDEN), v.dtype)
    out[:] = 0
    for first in range(
        start, stop, _BLOCK_ROWS
    ):  # A block is read by columns, so it must be small.
        count = min(_BLOCK_ROWS, stop - first)
        for row in range(count):
            _with_neighbours(slopes, starts, columns, values, first + row, block, row)
        _add_product(v[first : first + count], 1, v.shape[1], block[:count], out)


@njit(cache=True, inline="always")
def _with_neighbours(
    x: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    row: int,
    out: np.ndarray,
    to: int,
) -> None:
    """out[to] = ((A + I) x)[row]."""
    for h in range(0, HIDDEN, LANES):
        total = load(x, row * HIDDEN + h, LANES)
        for edge in range(np.int64(starts[row]), np.int64(starts[row + 1])):
            other = np.int64(columns[np.uint64(edge)])
            total = add_scaled(total, values, edge, load(x, other * HIDDEN + h, LANES))
        store(out, to * HIDDEN + h, total)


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
