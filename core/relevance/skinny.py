"""Batched products of constant tiles with matrices of a few columns.

They are nearly all of the GCN's work, and BLAS libraries spend longer packing such operands than
multiplying them.
"""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from weakshot.core.simd import LANES, add_scaled, load, match_threads, store


def skinny_product(tiles: Tensor, right: Tensor, *, transposed: bool = False) -> Tensor:
    """tiles @ right, or tilesᵀ @ right, for contiguous tiles. Differentiable in `right`."""
    if tiles.device.type != "cpu":
        return (tiles.mT if transposed else tiles) @ right
    if (columns := right.shape[2]) % LANES:
        padded = torch.nn.functional.pad(right, (0, -columns % LANES))
        return _Product.apply(tiles, padded, transposed)[..., :columns]
    return _Product.apply(tiles, right, transposed)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: Tensor, right: Tensor, transposed: bool) -> Tensor:
        ctx.tiles, ctx.transposed = tiles, transposed
        left = tiles.mT if transposed else tiles
        assert tiles.is_contiguous()
        assert right.shape[:2] == (len(tiles), left.shape[2])
        out = right.new_empty(len(tiles), left.shape[1], right.shape[2])
        match_threads()
        _multiply(
            tiles.numpy(), *left.stride()[1:], right.detach().contiguous().numpy(), out.numpy()
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, _Product.apply(ctx.tiles, grad, not ctx.transposed), None


@njit(parallel=True, nogil=True, cache=True)
def _multiply(
    tiles: np.ndarray, down: int, across: int, right: np.ndarray, out: np.ndarray
) -> None:
    for tile in prange(len(tiles)):
        _multiply_tile(tiles[tile], down, across, right[tile], out[tile])


@njit(cache=True)
def _multiply_tile(
    left: np.ndarray, down: int, across: int, right: np.ndarray, out: np.ndarray
) -> None:
    """Entry (i, k) is left.flat[i × down + k × across]. Eight rows stay in registers."""
    out[:] = 0
    zero, last, width = load(out, 0, LANES), len(out) - 1, out.shape[1]
    for i in range(0, len(out), 8):
        # Rows past the end repeat the last one.
        r0, r1, r2, r3 = i, min(i + 1, last), min(i + 2, last), min(i + 3, last)
        r4, r5, r6, r7 = min(i + 4, last), min(i + 5, last), min(i + 6, last), min(i + 7, last)
        for column in range(0, width, LANES):
            s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = zero
            for k in range(len(right)):
                row, at = load(right, k * width + column, LANES), k * across
                s0 = add_scaled(s0, left, r0 * down + at, row)
                s1 = add_scaled(s1, left, r1 * down + at, row)
                s2 = add_scaled(s2, left, r2 * down + at, row)
                s3 = add_scaled(s3, left, r3 * down + at, row)
                s4 = add_scaled(s4, left, r4 * down + at, row)
                s5 = add_scaled(s5, left, r5 * down + at, row)
                s6 = add_scaled(s6, left, r6 * down + at, row)
                s7 = add_scaled(s7, left, r7 * down + at, row)
            for offset, total in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
                store(out, min(i + offset, last) * width + column, total)
