"""Sums over pairs that hold one tile of rows at a time."""

from collections.abc import Callable, Iterator

from torch import Tensor
from torch.utils.checkpoint import checkpoint

TILE_VALUES = 1 << 23
"""The most values in one tile's largest tensor: 32 MiB of float32."""


def row_tiles(rows: int, values_per_row: int) -> Iterator[slice]:
    step = max(1, TILE_VALUES // max(1, values_per_row))
    return (slice(first, first + step) for first in range(0, rows, step))


def sum_over_rows(term: Callable[..., Tensor], values_per_row: int, *rows: Tensor) -> Tensor:
    """Σ term(*tile) over tiles of the `rows` tensors, each recomputed in the backward pass."""
    tiles = list(row_tiles(len(rows[0]), values_per_row))
    if len(tiles) <= 1:
        return term(*rows)
    # split, unlike slicing, does not give every tile a full-size gradient.
    parts = zip(*(tensor.split(tiles[0].stop) for tensor in rows), strict=True)
    first, *rest = (
        checkpoint(term, *part, use_reentrant=False, preserve_rng_state=False) for part in parts
    )
    return sum(rest, first)
