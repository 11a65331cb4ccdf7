"""Random streams named by what they are for, never by who draws them."""

import zlib

import numpy as np


def generator(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """The same stream on every worker and after every restart."""
    # The key count is included because NumPy pads a seed sequence with zeros.
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), len(keys), *keys])
