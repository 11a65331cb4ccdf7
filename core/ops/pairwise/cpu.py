"""The pairwise kernels for CPUs: register tiles over packed panels, on torch's thread count.

Every output is summed by one thread in a fixed order, so results do not depend on that count.
"""

import numpy as np
from numba import njit, prange
from torch import Tensor

from weakshot.core.ops.simd import (
    LANES,
    add_max,
    add_scaled,
    add_where_greater,
    load,
    match_threads,
    store,
)

# Both kernels hold four rows in registers. AVX-512 has 32 registers to spend, the others 16.
COLUMNS = LANES * (4 if LANES == 16 else 2)
STRIP = LANES * (2 if LANES == 16 else 1)
DEPTH, TASK_COLUMNS = 128, 64  # A panel of b this size stays in cache while rows stream past it.
BLOCK = 128  # So do BLOCK × STRIP strips of b and Q.
MAX_TASK_ROWS = 512  # This bounds the scratch array in which a thread accumulates its sums.


def max_sums(a: Tensor, b: Tensor, w: Tensor) -> Tensor:
    """Σ_h w_h max(a_ih, -b_jh): [M, H], [N, H], [H] -> [M, N]."""
    out = a.new_empty(len(a), len(b))
    threads = match_threads()
    # Each task packs its own panels, so take the most rows that still give every thread work.
    blocks = max(-(-len(a) // MAX_TASK_ROWS), threads * TASK_COLUMNS // len(b))
    _max_sums(_array(a), _array(b), _array(w), out.numpy(), -(-len(a) // blocks))
    return out


def mask_sums(a: Tensor, b: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Return the backward pass's sums P [M, H] and Q [N, H], from the logits' gradient g [M, N].

    The package's docstring defines them.
    """
    p, q = a.new_empty(a.shape), b.new_empty(b.shape)
    match_threads()
    _mask_sums(_array(a), _array(b), _array(g), p.numpy(), q.numpy())
    return p, q


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


@njit(inline="always")
def _aligned_zeros(rows: int, width: int, like: np.ndarray) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    flat = np.zeros(rows * width + 16, like.dtype)
    skip = (-np.int64(flat.ctypes.data) % 64) // flat.itemsize
    return flat[skip : skip + rows * width].reshape(rows, width)


@njit(parallel=True, nogil=True, cache=True)
def _max_sums(a: np.ndarray, b: np.ndarray, w: np.ndarray, out: np.ndarray, task_rows: int) -> None:
    down, across = -(-len(a) // task_rows), -(-len(b) // TASK_COLUMNS)
    for task in prange(down * across):
        i, j = divmod(np.int64(task), across)
        rows = slice(i * task_rows, (i + 1) * task_rows)
        columns = slice(j * TASK_COLUMNS, (j + 1) * TASK_COLUMNS)
        _max_tile(a[rows], b[columns], w, out[rows, columns])


@njit(cache=True)
def _max_tile(a: np.ndarray, b: np.ndarray, w: np.ndarray, out: np.ndarray) -> None:
    """Compute one tile of `max_sums`.

    |w| is multiplied into both arguments of the max, and the units of each sign are summed apart.
    That leaves a max and an add, which AMD cores run on separate ports, unlike a multiply-add.
    """
    panel = _aligned_zeros(DEPTH, TASK_COLUMNS, a)
    sums = _aligned_zeros(len(a) + 3, TASK_COLUMNS, a)
    rows, signs = _aligned_zeros(4, DEPTH, a), np.array([1, -1], a.dtype)
    zero = load(sums, 0, COLUMNS)
    for first in range(0, len(w), DEPTH):
        part = w[first : first + DEPTH]
        scale, negative = np.abs(part), np.nonzero(part < 0)[0]
        units = np.concatenate((np.nonzero(~(part < 0))[0], negative)).view(np.uint64)
        bounds = (0, len(part) - len(negative), len(part))
        for j in range(len(b)):
            values = b[j, first : first + DEPTH]
            for position, h in enumerate(units):
                panel[position, j] = -scale[h] * values[h]
        for i in range(0, len(a), 4):
            # Rows past the end keep old values, and land in the spare rows of `sums`.
            for row in range(min(4, len(a) - i)):
                for unit in range(len(scale)):
                    h = np.uint64(unit)  # Unsigned, to spare the negative-index check.
                    rows[row, h] = scale[h] * a[i + row, np.uint64(first) + h]
            for column in range(0, len(b), COLUMNS):
                for side in range(2):
                    s0 = s1 = s2 = s3 = zero
                    for position in range(bounds[side], bounds[side + 1]):
                        h = units[np.uint64(position)]
                        minus_b = load(panel, position * TASK_COLUMNS + column, COLUMNS)
                        s0 = add_max(s0, rows[0, h], minus_b)
                        s1 = add_max(s1, rows[1, h], minus_b)
                        s2 = add_max(s2, rows[2, h], minus_b)
                        s3 = add_max(s3, rows[3, h], minus_b)
                    for row, partial in enumerate((s0, s1, s2, s3)):
                        at = (i + row) * TASK_COLUMNS + column
                        store(sums, at, add_scaled(load(sums, at, COLUMNS), signs, side, partial))
    for i in range(len(a)):
        for j in range(out.shape[1]):
            out[i, j] = sums[i, j]


@njit(parallel=True, nogil=True, cache=True)
def _mask_sums(a: np.ndarray, b: np.ndarray, g: np.ndarray, p: np.ndarray, q: np.ndarray) -> None:
    # Threads split the hidden units, so one pass over the pairs fills both P and Q with no race.
    for strip in prange(-(-a.shape[1] // STRIP)):
        _mask_strip(a, b, g, p, q, np.int64(strip) * STRIP)


@njit(cache=True)
def _mask_strip(
    a: np.ndarray, b: np.ndarray, g: np.ndarray, p: np.ndarray, q: np.ndarray, first: int
) -> None:
    """Fill the STRIP hidden units of P and Q that start at `first`."""
    rows, columns = g.shape
    a_strip, p_strip = _aligned_zeros(rows + 3, STRIP, a), _aligned_zeros(rows + 3, STRIP, a)
    b_strip, q_strip = _aligned_zeros(columns, STRIP, a), _aligned_zeros(columns, STRIP, a)
    width = min(STRIP, a.shape[1] - first)
    _copy_columns(a, first, a_strip[:rows], 0, width)
    _copy_columns(b, first, b_strip, 0, width)
    np.negative(b_strip, b_strip)
    a_strip[rows:] = -np.inf  # Spare rows fail every comparison, so they add nothing to Q.
    for start in range(0, columns, BLOCK):
        for i in range(0, rows, 4):
            i1, i2, i3 = min(i + 1, rows - 1), min(i + 2, rows - 1), min(i + 3, rows - 1)
            at0, at1, at2, at3 = i * STRIP, (i + 1) * STRIP, (i + 2) * STRIP, (i + 3) * STRIP
            a0, p0 = load(a_strip, at0, STRIP), load(p_strip, at0, STRIP)
            a1, p1 = load(a_strip, at1, STRIP), load(p_strip, at1, STRIP)
            a2, p2 = load(a_strip, at2, STRIP), load(p_strip, at2, STRIP)
            a3, p3 = load(a_strip, at3, STRIP), load(p_strip, at3, STRIP)
            for offset in range(min(BLOCK, columns - start)):
                j, at = np.uint64(start + offset), (start + offset) * STRIP
                minus_b, qj = load(b_strip, at, STRIP), load(q_strip, at, STRIP)
                p0, qj = add_where_greater(p0, qj, g[i, j], a0, minus_b)
                p1, qj = add_where_greater(p1, qj, g[i1, j], a1, minus_b)
                p2, qj = add_where_greater(p2, qj, g[i2, j], a2, minus_b)
                p3, qj = add_where_greater(p3, qj, g[i3, j], a3, minus_b)
                store(q_strip, at, qj)
            store(p_strip, at0, p0)
            store(p_strip, at1, p1)
            store(p_strip, at2, p2)
            store(p_strip, at3, p3)
    _copy_columns(p_strip[:rows], 0, p, first, width)
    _copy_columns(q_strip, 0, q, first, width)


@njit(cache=True)
def _copy_columns(source: np.ndarray, start: int, target: np.ndarray, to: int, width: int) -> None:
    for i in range(len(source)):
        if width == STRIP:
            store(
                target, i * target.shape[1] + to, load(source, i * source.shape[1] + start, STRIP)
            )
        else:
            for h in range(width):
                target[i, to + h] = source[i, start + h]
