"""Where one image lies within another, roughly, from their sketches alone."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from weakshot.core.scoring.duplicates import SKETCH_SIDE

_SCALES = (1, 0.94, 0.87, 0.8, 0.72, 0.64, 0.56)
"""The shares of a side that a crop may keep. Steps move an edge by under a sketch's pixel."""
_INNER = slice(1, SKETCH_SIDE - 1)  # The outermost pixels mix with whatever was cut off.
ORIENTATIONS = 8  # Four quarter turns, each mirrored or not.
_BATCH = 16  # The products of this many pairs stay in a core's cache.


class Placement(NamedTuple):
    """The best crop and orientation that map one image of a pair into the other."""

    correlation: float
    """The correlation of the two sketches' gradients under this placement."""
    is_outer: bool
    """Whether the first image holds the second, as a framed copy does."""
    orientation: int
    """How to `orient` the first image."""
    window: np.ndarray
    """[2, 2]: for y and for x, the share of the outer side and its centre, from -1 to 1."""


def orient(image: np.ndarray, orientation: int) -> np.ndarray:
    """One of the ORIENTATIONS that mirroring and quarter turns give to [..., H, W]."""
    image = image.swapaxes(-1, -2) if orientation & 4 else image
    return image[..., :: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1]


def best_placements(first: np.ndarray, second: np.ndarray) -> list[Placement]:
    """Find the best `Placement` for each of P pairs of grey sketches.

    Both arrays are [P, SKETCH_SIDE, SKETCH_SIDE].
    """
    placements, windows = [], _windows()
    for start in range(0, len(first), _BATCH):
        rows = slice(start, start + _BATCH)
        turned = np.stack([orient(first[rows], turn) for turn in range(ORIENTATIONS)], 1)
        turns = _likely_orientations(turned, second[rows])
        turned = np.take_along_axis(turned, turns[:, :, None, None], 1)
        a, b = torch.from_numpy(turned).float(), torch.tensor(second[rows, None]).float()
        scores = torch.stack([_correlations(a, b), _correlations(b, a)], 1)
        best, positions = scores.flatten(1).max(1)
        indexes = np.unravel_index(positions.numpy(), scores.shape[1:])
        for score, orientations, is_outer, at, y, x in zip(
            best.tolist(), turns, *indexes, strict=True
        ):
            placements.append(
                Placement(score, bool(is_outer), int(orientations[at]), windows[[y, x]])
            )
    return placements


def _likely_orientations(turned: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[P, 3]: upright, mirrored, and whichever of the rare others fits best without a crop."""
    gaps = np.square(turned[:, 2:].astype(np.float32) - second[:, None]).sum((2, 3))
    return np.stack(np.broadcast_arrays(0, 1, 2 + gaps.argmin(1)), 1)


def _correlations(inner: Tensor, outer: Tensor) -> Tensor:
    """[..., S, S] twice -> [..., K, K]: `inner` against each window of `outer`, by y and by x.

    A window is Y @ outer @ X.T, so all K × K inner products follow from 2K small products.
    """
    values, slopes = _samplers()
    inner = inner[..., _INNER, _INNER]
    outer = outer - outer.mean((-1, -2), keepdim=True)
    product, energy, inner_energy = torch.zeros(3)
    for y, x, gradient in ((slopes, values, inner.diff(dim=-2)), (values, slopes, inner.diff())):
        left = torch.einsum("kiu,...ij->...kuj", y, gradient).flatten(-2)
        right = torch.einsum("...uv,kjv->...kuj", outer, x).flatten(-2)
        product = product + left @ right.mT
        left = torch.einsum("kuw,...wv->...kuv", y.mT @ y, outer).flatten(-2)
        right = torch.einsum("...uw,kwv->...kuv", outer, x.mT @ x).flatten(-2)
        energy = energy + left @ right.mT
        inner_energy = inner_energy + gradient.square().sum((-1, -2), keepdim=True)
    return product / (energy * inner_energy).clamp_min(1).sqrt()


@cache
def _windows() -> np.ndarray:
    """[K, 2]: each window's share of a side, and its centre. Centres are about a pixel apart."""
    counts = (1 + 2 * int(np.ceil((1 - scale) * SKETCH_SIDE / 2)) for scale in _SCALES)
    return np.array(
        [
            (scale, centre)
            for scale, count in zip(_SCALES, counts, strict=True)
            for centre in np.linspace(scale - 1, 1 - scale, count)
        ]
    )


@cache
def _samplers() -> tuple[Tensor, Tensor]:
    """Matrices [K, inner pixels, S] that interpolate each window, and their differences."""
    pixels = np.arange(SKETCH_SIDE)
    scale, centre = _windows().T[:, :, None]
    positions = scale * ((2 * pixels[_INNER] + 1) / SKETCH_SIDE - 1) + centre
    distances = ((positions + 1) * SKETCH_SIDE / 2 - 0.5)[:, :, None] - pixels
    values = torch.from_numpy(np.maximum(0, 1 - np.abs(distances))).float()
    return values, values.diff(dim=1)
