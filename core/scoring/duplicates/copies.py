"""Deciding which of some look-alikes are one picture, resized or re-encoded.

Each image is compared with the first of a group, never with a later member, so that a chain of
small differences cannot join two different pictures.
"""

import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from PIL import Image

from weakshot.core.scoring.duplicates.filters import blur, cell_means, local_range, resized
from weakshot.core.scoring.duplicates.sketches import look_alike

MAX_SIDE = 256
"""Packing's default. Larger images are compared at this size, which bounds the cost."""
GROUPS_TRIED = 3
"""An image is compared with this many groups, the nearest by sketch."""

# Resizing and compression err in proportion to the contrast around a pixel. A gap that passes this
# many levels, plus this share of that contrast, is something that only one of the images shows.
CHANGE_LEVELS = 14
CHANGE_SHARE = 0.3
_BLOCK_RADIUS = 4  # A JPEG's errors spread over its 8 × 8 blocks.

SERIES = ((5, 0.5, 0.8), (20, 0.9, 0.5))
"""Two signs of a fixed camera, as (files, a quantile of the cells, the least gap there in levels).

A few exposures show their noise nearly everywhere. Shrinking large frames leaves it only at edges,
where resized copies differ too, but the web seldom holds 20 versions of a picture at one size.
"""
_SERIES_SHARE = 0.8  # Of the distinct files. Versions of a picture come in many sizes.
_MAX_REPEATS = 3  # Files for each distinct one. A placeholder mostly recurs byte for byte.
_GRAIN_PAIRS = 16


class Grain(NamedTuple):
    """How much two exposures of a series differ."""

    quantile: float
    levels: float


@dataclass(frozen=True)
class Picture:
    """A JPEG's bytes, with its image opened on demand."""

    jpeg: bytes

    @cached_property
    def image(self) -> Image.Image:
        """Decoded when its pixels are first needed."""
        return Image.open(io.BytesIO(self.jpeg), formats=["JPEG"])

    @property
    def encoding(self) -> tuple[object, ...]:
        """What all files of one camera share: their size and their quantisation tables."""
        return self.image.size, str(getattr(self.image, "quantization", None))


def group_copies(jpegs: Sequence[bytes], sketches: np.ndarray) -> np.ndarray:
    """Return, for each image, the index of the first image that it is a copy of.

    An image that is a copy of no earlier one gets its own index, so put first the images that
    should lead their groups. `sketches` is [N, SKETCH_BYTES].
    """
    numbers: dict[bytes, int] = {}
    same_file = np.array([numbers.setdefault(jpeg, at) for at, jpeg in enumerate(jpegs)])
    pictures = {at: Picture(jpeg) for jpeg, at in numbers.items()}
    firsts, leaders, levels = np.arange(len(jpegs)), [0], sketches.astype(np.float32)
    grain = (
        series_grain([*pictures.values()]) if len(jpegs) <= _MAX_REPEATS * len(pictures) else None
    )
    for at in [*pictures][1:]:
        distances = np.square(levels[leaders] - levels[at]).sum(1)
        for leader in np.take(leaders, distances.argsort(kind="stable")[:GROUPS_TRIED]):
            if look_alike(sketches[leader], sketches[at]) and are_copies(
                pictures[leader], pictures[at], grain
            ):
                firsts[at] = leader
                break
        else:
            leaders.append(at)
    return firsts[same_file]


def series_grain(pictures: Sequence[Picture]) -> Grain | None:
    """If these distinct look-alikes are exposures of a fixed camera, how much they differ.

    Two frames of a still scene differ less than a picture and its compressed copy do, so no pair
    shows which it is. A series does: it has many files of one encoding, no two of them equal.
    """
    by_encoding = defaultdict(list)
    for picture in pictures:
        by_encoding[picture.encoding].append(picture)
    series = max(by_encoding.values(), key=len)
    pairs = [*pairwise(series[:: -(-len(series) // _GRAIN_PAIRS)])]
    for files, quantile, minimum in SERIES:
        if len(series) >= max(files, _SERIES_SHARE * len(pictures)):
            levels = float(np.median([_gap(a, b, quantile) for a, b in pairs]))
            if levels >= minimum:
                return Grain(quantile, levels)
    return None


def are_copies(a: Picture, b: Picture, grain: Grain | None = None) -> bool:
    """Whether two pictures differ only as resizing and compression would make them.

    Given the `grain` of a series, they must also share one exposure's noise.
    """
    if grain and (a.image.size != b.image.size or _gap(a, b, grain.quantile) > grain.levels / 4):
        return False
    return not has_local_change(*_at_one_size(a, b, "YCbCr"))


def has_local_change(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether one of two aligned images [C, H, W] shows something that the other lacks."""
    # The lesser contrast, or a scratch would excuse itself.
    contrast = np.minimum(*(local_range(x[0], _BLOCK_RADIUS) for x in (a, b)))
    gap = np.abs(blur(a[0] - b[0], 1.0))
    if len(a) > 1:  # JPEG keeps colour at half the resolution, and coarsely.
        gap = np.maximum(gap, np.abs(blur(a[1:] - b[1:], 3.0)).max(0) / 2)
    return bool((gap > CHANGE_LEVELS + CHANGE_SHARE * contrast).any())


def _at_one_size(a: Picture, b: Picture, mode: str) -> tuple[np.ndarray, np.ndarray]:
    width, height = np.minimum(a.image.size, b.image.size)
    scale = min(1, MAX_SIDE / np.sqrt(width * height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return resized(a.image.convert(mode), size), resized(b.image.convert(mode), size)


def _gap(a: Picture, b: Picture, quantile: float) -> float:
    """That quantile of the cells' root mean square gaps."""
    first, second = _at_one_size(a, b, "L")
    return float(np.sqrt(np.quantile(cell_means((first - second) ** 2), quantile)))
