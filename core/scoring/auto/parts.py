"""Cutting a large set into parts, so that `auto`'s memory and fitting do not grow with it.

The model is fitted on the first part and applied to the others. Each part is a random sample of
every class, and has all verified rows. A small class is in several parts, so that every part knows
it well. A choice that depends only on the label leaves P(class | image, label) as it is.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from weakshot.core.rng import generator
from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.rows import Labelling


class Part(NamedTuple):
    """Some rows, of which every row of the set is `owned` by exactly one part."""

    rows: Tensor
    """[n], in rising order."""
    owned: Tensor
    """A mask [n] of those whose results this part gives."""


def deal_parts(data: Labelling, seed: int) -> list[Part]:
    """Return the parts. The web rows must be sorted by class. A small set is one part."""
    total, floor = len(data.labels), CONSTANTS.min_part_rows_per_class
    count = min(-(-data.web // CONSTANTS.part_rows), data.web // (data.classes * floor))
    if count < 2:
        return [Part(torch.arange(total), torch.ones(total, dtype=torch.bool))]
    rng, first = generator(seed, "parts"), 0
    members: list[list[np.ndarray]] = [[] for _ in range(count)]
    owners = np.zeros(total, np.int32)
    for size in filter(None, data.labels[: data.web].bincount().tolist()):
        order, share = first + rng.permutation(size), max(-(-size // count), min(size, floor))
        owners[order] = np.arange(size) // share
        for number, rows in enumerate(members):
            rows.append(order[(number * share + np.arange(share)) % size])
        first += size
    verified = np.flatnonzero((data.reviewed | ~data.is_web).numpy())
    parts = (np.union1d(np.concatenate(rows), verified) for rows in members)
    return [
        Part(torch.from_numpy(rows), torch.from_numpy(owners[rows] == number))
        for number, rows in enumerate(parts)
    ]
