"""Cosines and clusters of int8 features."""

import math

import numpy as np

from weakshot.core.rng import generator
from weakshot.core.scoring.review import SCALE

CHUNK_ROWS = 4096
"""So many rows fit the cache in float32."""
MAX_GROUPS = 24
"""A person can still judge that many groups of a class in a minute or two."""
_FITTED_ROWS, _ITERATIONS = 4096, 12


def products(features: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Multiply int8 features [N, D], as unit vectors, by `vectors` [D] or [D, K]."""
    scaled = vectors.astype(np.float32) / SCALE
    out = np.empty((len(features), *scaled.shape[1:]), np.float32)
    for start in range(0, len(features), CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        np.matmul(features[rows].astype(np.float32), scaled, out=out[rows])
    return out


def units(features: np.ndarray) -> np.ndarray:
    """Convert int8 features to float32 unit vectors."""
    return features.astype(np.float32) / SCALE


def look_alike_groups(features: np.ndarray) -> np.ndarray:
    """Return a group number [N] for each image, by spherical k-means. It is the same each time."""
    rng = generator(0, "look-alike groups")
    x = units(features[rng.permutation(len(features))[:_FITTED_ROWS]])
    count = min(MAX_GROUPS, math.ceil(len(features) ** 0.5))
    centres, nearest = x[:1], x @ x[0]
    while len(centres) < count:  # k-means++ gives the odd images groups of their own.
        chance = (1 - nearest.astype(np.float64)).clip(1e-6) ** 2
        centre = x[rng.choice(len(x), p=chance / chance.sum())]
        centres, nearest = np.vstack([centres, centre]), np.maximum(nearest, x @ centre)
    for _ in range(_ITERATIONS):
        sums = np.eye(count, dtype=np.float32)[(x @ centres.T).argmax(1)].T @ x
        centres = sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-6)
    return products(features, centres.T).argmax(1)
