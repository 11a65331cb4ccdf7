"""Bilinear rotation on a CPU, in integers.

A pixel's channels lie 16 bits apart in one 64-bit word, so one multiplication weighs all three.
"""

import numpy as np
from numba import njit, uint64

_LOW_BYTES = 0x00FF_00FF_00FF
_HALVES = 0x0080_0080_0080
_ONE = 1 << 16  # Coordinates have 16 bits after the point, and weights 8.


@njit(nogil=True, cache=True)
def warp(square: np.ndarray, matrix: np.ndarray, fill: int, out: np.ndarray) -> None:
    """[S, S, 3] -> [S, S, 3]. `matrix` is one of `Views.matrices()`."""
    side = len(square)
    # A border of the fill stands for all that lies outside, so clamping replaces every test.
    stride = side + 3
    words = np.full(stride * stride, fill * 0x1_0001_0001, np.uint64)
    for y in range(side):
        line, row = square[y].ravel(), words[(y + 1) * stride + 1 :]
        for x in range(side):
            at = uint64(3 * x)
            red, green, blue = line[at], line[at + uint64(1)], line[at + uint64(2)]
            row[uint64(x)] = uint64(red) | uint64(green) << 16 | uint64(blue) << 32
    centre, last = (side - 1) / 2, (side + 1) * _ONE
    du, dv = round(matrix[0, 0] * _ONE), round(matrix[1, 0] * _ONE)
    places, blended = np.empty((3, side), np.uint32), np.empty(side, np.uint64)
    for y in range(side):
        u0 = round((centre + 1 - matrix[0, 0] * centre + matrix[0, 1] * (y - centre)) * _ONE) + 128
        v0 = round((centre + 1 - matrix[1, 0] * centre + matrix[1, 1] * (y - centre)) * _ONE) + 128
        for x in range(side):  # Apart from the gathers, so that it is vectorised.
            u, v = min(max(u0 + x * du, 0), last), min(max(v0 + x * dv, 0), last)
            places[0, x] = (v >> 16) * stride + (u >> 16)
            places[1, x], places[2, x] = u >> 8 & 255, v >> 8 & 255
        for x in range(side):
            at, across, down = uint64(places[0, x]), uint64(places[1, x]), uint64(places[2, x])
            below = at + uint64(stride)
            upper = _between(words[at], words[at + uint64(1)], across)
            lower = _between(words[below], words[below + uint64(1)], across)
            blended[x] = _between(upper, lower, down)
        line = out[y].ravel()
        for x in range(side):
            at, word = uint64(3 * x), blended[x]
            line[at], line[at + uint64(1)], line[at + uint64(2)] = word, word >> 16, word >> 32


@njit(inline="always")
def _between(first: int, second: int, weight: int) -> int:
    total = (first << uint64(8)) + (second - first) * weight + uint64(_HALVES)
    return total >> uint64(8) & uint64(_LOW_BYTES)
