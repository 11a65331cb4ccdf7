"""Seeded random streams. Each depends on its purpose, never on the process that draws from it."""

import zlib

import numpy as np


def generator(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """Return a generator that is the same on every worker and after every restart.

    Args:
        seed: The run's seed.
        purpose: A name that keeps this stream independent of the seed's other uses.
        *keys: Further non-negative integers that select a stream, such as the step.
    """
    # The key count is included because NumPy pads a seed sequence with zeros.
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), len(keys), *keys])
