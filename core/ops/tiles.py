"""Sums over pairs that hold one tile of rows at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

TILE_VALUES = 1 << 23
"""The most values in one tile's largest tensor: 32 MiB of float32."""
CUDA_TILE_VALUES = 1 << 26
"""256 MiB. Each tile costs a GPU some kernel launches, and smaller ones would leave it idle."""


def row_tiles(
    rows: int, values_per_row: int, device: torch.device | None = None
) -> Iterator[slice]:
    """Split `rows` into slices that each keep a [tile, values_per_row] tensor within budget.

    The budget is the GPU's if `device` is one. The last slice may reach past `rows`.
    """
    values = CUDA_TILE_VALUES if device and device.type == "cuda" else TILE_VALUES
    step = max(1, values // max(1, values_per_row))
    return (slice(first, first + step) for first in range(0, rows, step))


def sum_over_rows(
    term: Callable[[Tensor, slice], Tensor],
    rows: Tensor,
    values_per_row: int,
    shared: Iterable[Tensor],
) -> Tensor:
    """Compute Σ term(rows[tile], tile) differentiably, with one tile's activations in memory.

    The sum is a scalar, so each tile's gradients are taken during the forward pass, and the
    backward pass only scales them. No tile is kept or recomputed.

    Args:
        term: Maps some of the rows, and the slice that they came from, to a scalar.
        rows: The tensor that is split along its first dimension.
        values_per_row: The size of `term`'s largest intermediate for one row.
        shared: Every other tensor that `term` reads and that may need a gradient. One that is left
            out silently gets none.
    """
    # One tile takes the same path as many: ZeRO needs the gradients in one order on every rank.
    tiles = list(row_tiles(max(1, len(rows)), values_per_row))
    wanted = [tensor for tensor in shared if tensor.requires_grad]
    return _TiledSum.apply(term, tiles, rows, *wanted)


class _TiledSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        term: Callable[[Tensor, slice], Tensor],
        tiles: list[slice],
        rows: Tensor,
        *shared: Tensor,
    ) -> Tensor:
        of_rows = torch.empty_like(rows) if rows.requires_grad else None
        totals: list[Tensor] = []
        for tile in tiles:
            with torch.enable_grad():
                part = rows[tile].detach().requires_grad_(rows.requires_grad)
                value = term(part, tile)
            inputs = shared if of_rows is None else (*shared, part)
            # The value, then the gradient of each shared tensor, then that of the rows.
            found = [value.detach(), *(torch.autograd.grad(value, inputs) if inputs else ())]
            if of_rows is not None:
                of_rows[tile] = found.pop()
            totals = totals or [torch.zeros_like(tensor) for tensor in found]
            for total in totals:
                total += found.pop(0)
        ctx.save_for_backward(of_rows, *totals[1:])
        return totals[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if g is None else scale * g for g in ctx.saved_tensors)
