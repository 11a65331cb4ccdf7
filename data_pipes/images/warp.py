"""Bilinear rotation on a CPU, in integers.

Eight bytes hold a pixel and the next, so a row of the output takes two loads a pixel. The rest is
arithmetic on whole rows, which the compiler vectorises.
"""

import numpy as np
from numba import njit

from weakshot.core.ops.simd import load, store

_ONE = 1 << 16  # Coordinates have 16 bits after the point, and weights 8.
_EVERY_BYTE = 0x0101_0101_0101_0101  # Multiplying by this repeats a weight in all eight bytes.


@njit(nogil=True, cache=True)
def warp(square: np.ndarray, matrix: np.ndarray, fill: int, out: np.ndarray) -> None:
    """Rotate and mirror a uint8 image [S, S, 3] into `out`, which has the same shape.

    `matrix` [2, 2] is one of `Views.matrices()`, and `fill` is the grey of the uncovered corners.
    """
    side = len(square)
    # A border of the fill stands for all that lies outside, so clamping replaces every test.
    stride, pixels, written = 3 * (side + 4), square.reshape(side, -1), out.reshape(side, -1)
    framed = np.full((side + 3) * stride, fill, np.uint8)
    for y in range(side):
        _copy(pixels[y], framed[(y + 1) * stride + 3 :])
    centre, last = (side - 1) / 2, (side + 1) * _ONE
    du, dv = round(matrix[0, 0] * _ONE), round(matrix[1, 0] * _ONE)
    positions = np.empty(side, np.int64)
    across = np.empty(side, np.int64)
    down = np.empty(side, np.int64)
    lines = np.zeros((4, 8 * side + 8), np.uint8)
    upper, lower, between, blended = lines[0], lines[1], lines[2], lines[3]
    for y in range(side):
        # The source position of the row's first pixel. The 1 skips the border, and the 128 rounds
        # to the nearest 8-bit weight.
        u0 = round((centre + 1 - matrix[0, 0] * centre + matrix[0, 1] * (y - centre)) * _ONE) + 128
        v0 = round((centre + 1 - matrix[1, 0] * centre + matrix[1, 1] * (y - centre)) * _ONE) + 128
        for x in range(side):
            u, v = min(max(u0 + x * du, 0), last), min(max(v0 + x * dv, 0), last)
            positions[x] = (v >> 16) * stride + (u >> 16) * 3
            across[x], down[x] = (u >> 8 & 255) * _EVERY_BYTE, (v >> 8 & 255) * _EVERY_BYTE
        for x in range(side):
            store(upper, 8 * x, load(framed, positions[x], 8))
            store(lower, 8 * x, load(framed, positions[x] + stride, 8))
        _blend(upper, lower, down.view(np.uint8), between)
        _blend(between, between[3:], across.view(np.uint8), blended)
        for x in range(side):
            store(upper, 3 * x, load(blended, 8 * x, 4))
        _copy(upper[: 3 * side], written[y])


@njit(inline="always")
def _blend(first: np.ndarray, second: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    for at in range(len(weights)):
        start = np.int64(first[at])
        out[at] = np.uint16((start << 8) + (second[at] - start) * weights[at] + 128) >> 8


@njit(inline="always")
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    """Numba's assignment to a slice is not vectorised."""
    for at in range(len(source)):
        target[at] = source[at]
