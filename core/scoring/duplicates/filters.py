"""Small filters on images that are arrays [H, W] or [C, H, W] of levels from 0 to 255."""

from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

CELL = 8
"""The side of the squares over which images are compared, which is that of JPEG's blocks."""


def resized(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """Resize to (width, height), as float32 [H, W] for a grey image and [C, H, W] otherwise."""
    pixels = np.asarray(image.resize(size, Image.Resampling.BICUBIC), np.float32)
    return pixels if pixels.ndim == 2 else np.ascontiguousarray(pixels.transpose(2, 0, 1))


def blur(image: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian blur of `sigma` pixels to the last two axes, as two matrix products."""
    height, width = image.shape[-2:]
    return _gaussian(height, sigma) @ image @ _gaussian(width, sigma).T


@lru_cache(maxsize=64)
def _gaussian(size: int, sigma: float) -> np.ndarray:
    distances = np.subtract.outer(np.arange(size), np.arange(size)) / sigma
    # Cut off, since the far tail's denormal numbers would slow every product.
    weights = np.exp(-(distances**2) / 2) * (np.abs(distances) <= 3)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def local_range(image: np.ndarray, radius: int) -> np.ndarray:
    """The greatest level minus the least, in the square around each pixel of [H, W]."""
    extremes = np.pad(np.stack([image, -image]), ((0, 0), *[(radius, radius)] * 2), "edge")
    for axis in (1, 2):
        shifted = np.moveaxis(sliding_window_view(extremes, 2 * radius + 1, axis), -1, 0)
        extremes = np.maximum.reduce(list(shifted))
    return extremes.sum(0)


def cell_means(image: np.ndarray) -> np.ndarray:
    """[H, W] -> the mean of each whole CELL, in one row. A smaller image is one cell."""
    height, width = (min(CELL, side) for side in image.shape)
    rows, columns = image.shape[0] // height, image.shape[1] // width
    whole = image[: rows * height, : columns * width]
    return whole.reshape(rows, height, columns, width).mean((1, 3)).ravel()
