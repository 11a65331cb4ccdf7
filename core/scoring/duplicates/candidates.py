"""Proposing, for any image, the held-out images that it may be an edit of."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from weakshot.core.ops.graphs.search import Neighbours, merge
from weakshot.core.rng import generator
from weakshot.core.scoring.duplicates import SKETCH_SIDE

CELL_ROWS = 512
PROBES = 16
"""The cells that a query searches, so it meets about PROBES × CELL_ROWS references at most."""
_FREQUENCIES = 8
"""The lowest of a sketch's 16 a side are kept. The higher ones change with the smallest crop."""
_CHUNK_ROWS = 16_384


def outlines(sketches: np.ndarray) -> Tensor:
    """Describe grey sketches [N, S, S] by unit rows that ignore mirroring, brightness and contrast.

    They are low cosine coefficients. Mirroring negates those that are odd across the image.
    """
    frequencies = torch.arange(_FREQUENCIES)
    basis = (frequencies[:, None] * (torch.arange(SKETCH_SIDE) + 0.5) * np.pi / SKETCH_SIDE).cos()
    # In photos a coefficient falls as its frequency rises. This gives each an equal say.
    rows = basis @ torch.tensor(sketches).float() @ basis.T
    rows *= torch.hypot(frequencies[:, None].float(), frequencies.float())
    rows[..., 1::2] = rows[..., 1::2].abs()
    return normalize(rows.flatten(1))


class InvertedFile:
    """Approximate nearest neighbours among unit rows, which are filed under random centres."""

    def __init__(self, references: Tensor) -> None:
        count = len(references) // CELL_ROWS if len(references) > PROBES * CELL_ROWS else 1
        chosen = generator(0, "cells").choice(len(references), count, replace=False)
        self._references, self._centres = references, references[chosen]
        cells = [(rows @ self._centres.T).argmax(1) for rows in references.split(_CHUNK_ROWS)]
        self._members = _rows_by_cell(torch.cat(cells)[:, None], count)

    def nearest(self, queries: Tensor, k: int) -> np.ndarray:
        """For queries [Q, D], return the indices [Q, k] of the nearest references, best first.

        Where fewer are found, -1 pads the row.
        """
        probed = (queries @ self._centres.T).topk(min(PROBES, len(self._centres))).indices
        found = Neighbours.none(queries, k)
        for rows, members in zip(
            _rows_by_cell(probed, len(self._centres)), self._members, strict=True
        ):
            best = (queries[rows] @ self._references[members].T).topk(min(k, len(members)))
            offered = Neighbours(members[best.indices].int(), best.values)
            so_far = Neighbours(found.index[rows], found.similarity[rows])
            found.index[rows], found.similarity[rows] = merge([so_far, offered], k)
        return found.index.cpu().numpy()


def _rows_by_cell(cells: Tensor, count: int) -> tuple[Tensor, ...]:
    """[N, P] cells of each row -> the rows of each of `count` cells."""
    sizes = cells.flatten().bincount(minlength=count).tolist()
    return (cells.flatten().argsort(stable=True) // cells.shape[1]).split(sizes)
