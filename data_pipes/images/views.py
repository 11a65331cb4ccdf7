"""The crop, rotation and flip of each image, drawn on the host so that any decoder repeats them."""

from dataclasses import dataclass

import numpy as np

from weakshot.data_pipes.settings import AugmentSettings

_DRAWS = 6  # The random numbers of one view.
_MAX_STRETCH = 4 / 3  # The limit on a crop's aspect ratio, as in torchvision's RandomResizedCrop.


@dataclass(frozen=True)
class Views:
    """Crop to `boxes`, resize to a square, then rotate about the centre and mirror.

    An axis shrinks bilinearly with antialiasing. It grows bicubically, since a blurred enlargement
    costs small images about 2 points of top-1.
    """

    boxes: np.ndarray
    """[B, 4] in whole pixels: top, left, height, width."""
    angles: np.ndarray
    """[B] in radians."""
    flips: np.ndarray

    def __getitem__(self, images: slice) -> "Views":
        return Views(self.boxes[images], self.angles[images], self.flips[images])

    def matrices(self) -> np.ndarray:
        """Return [B, 2, 2] maps from an output pixel's (x, y) to the input's that it shows.

        Both are measured from the image's centre.
        """
        cos, sin, mirror = np.cos(self.angles), np.sin(self.angles), np.where(self.flips, -1, 1)
        entries = np.stack([cos * mirror, -sin, sin * mirror, cos], axis=1)
        return entries.reshape(-1, 2, 2).astype(np.float32)


def centre_views(sizes: np.ndarray, crop: float) -> Views:
    """Return each image's central square, whose side is `crop` times the shorter one.

    `sizes` is [B, 2], as height and width.
    """
    side = np.maximum(1, np.rint(sizes.min(1, keepdims=True) * crop)).astype(np.int64)
    boxes = np.concatenate([(sizes - side) // 2, side, side], axis=1)
    return Views(boxes, np.zeros(len(sizes)), np.zeros(len(sizes), bool))


def random_views(
    sizes: np.ndarray, settings: AugmentSettings, rng: np.random.Generator, skip: int = 0
) -> Views:
    """Draw a random crop, rotation and flip for each image, as SimTrans augments.

    `sizes` is [B, 2], as height and width. A crop that would overhang shrinks to fit and keeps its
    shape. With `skip`, the views are those that would follow that many other images' views.
    """
    assert isinstance(rng.bit_generator, np.random.PCG64)  # It takes one step for each float.
    rng.bit_generator.advance(_DRAWS * skip)
    scale, stretch, top, left, turn, coin = rng.random((len(sizes), _DRAWS)).T
    area = sizes.prod(1, dtype=np.float64) * (settings.min_scale + scale * (1 - settings.min_scale))
    aspect = _MAX_STRETCH ** (2 * stretch - 1)
    wanted = np.sqrt(np.stack([area / aspect, area * aspect], axis=1))
    wanted *= np.minimum(1, (sizes / wanted).min(1, keepdims=True))
    shape = np.clip(np.rint(wanted), 1, sizes).astype(np.int64)
    corner = (np.stack([top, left], axis=1) * (sizes - shape + 1)).astype(np.int64)
    angles = np.deg2rad(settings.rotation) * (2 * turn - 1)
    return Views(np.concatenate([corner, shape], axis=1), angles, (coin < 0.5) & settings.mirrors)
