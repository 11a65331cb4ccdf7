"""The search for edits of held-out images, as tasks for the workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch

from weakshot.core.progress import Event, Listener
from weakshot.core.scoring.duplicates.candidates import InvertedFile, outlines
from weakshot.core.scoring.duplicates.copies import Picture
from weakshot.core.scoring.duplicates.edits import Overlap, overlap
from weakshot.core.scoring.duplicates.placement import Placement, best_placements
from weakshot.core.scoring.duplicates.scenes import OVERLAPS
from weakshot.data_pipes.loader.feature_cache import FeatureCache
from weakshot.data_pipes.loader.features import UnitRows
from weakshot.data_pipes.samples import sample_id
from weakshot.data_pipes.storage.locations import Location
from weakshot.distributed.runtime.devices import WorkerContext
from weakshot.distributed.tasks.duplicates import TASK_IMAGES, StoredImages
from weakshot.distributed.workers.base import Workers

BY_FEATURES, BY_OUTLINE = 2, 2
"""How many held-out images each kind of search proposes for an image."""
MIN_CORRELATION, HIGH_CORRELATION = 0.5, 0.8
"""Thresholds on the correlation of two sketches, for a pair to be worth aligning.

An image's best candidate needs the first, and any other the second. A deep crop or a turn of 8°
falls to the first. Nineteen in twenty strangers stay below the second.
"""
_WIDTHS = {"placed": 1, "aligned": len(Overlap._fields)}
"""The steps whose results are kept, and how many numbers each gives a pair."""


class Embedded(NamedTuple):
    """A set's images in the order of their features."""

    features: UnitRows
    rows: np.ndarray
    """Each one's row among all images."""


class _Queries(NamedTuple):
    features: UnitRows
    stored: range
    rows: np.ndarray
    images: StoredImages


@dataclass(frozen=True)
class _References:
    name: str
    """Stands for the rest, so that a worker indexes them once."""
    sets: Sequence[Embedded] = field(compare=False)
    rows: np.ndarray = field(compare=False)
    images: StoredImages = field(compare=False)
    memory: Location = field(compare=False)


def find_overlaps(
    workers: Workers,
    images: StoredImages,
    sets: Sequence[Embedded],
    held_out: Sequence[Embedded],
    name: str,
    memory: Location,
    listener: Listener,
) -> np.ndarray:
    """Find the pairs of an image and a held-out image that show one picture, at least in part.

    Args:
        workers: Run the search.
        images: All images, which the `rows` of both kinds of set index.
        sets: The sets whose images are checked.
        held_out: The sets that they are checked against.
        name: Unique to `held_out`. Workers cache their search index under it.
        memory: A folder for the results of each pair of pictures, so that none is compared twice.
        listener: Is told of the images that have been checked.

    Returns:
        A structured array of the dtype OVERLAPS, with an entry for each pair.
    """
    rows = np.concatenate([embedded.rows for embedded in held_out])
    references, tasks = _References(name, held_out, rows, images[rows], memory), []
    for features, rows in sets:
        for start in range(0, len(rows), TASK_IMAGES):
            part = rows[start : start + TASK_IMAGES]
            tasks.append(_Queries(features, range(start, start + len(part)), part, images[part]))
    found = workers.map(partial(_overlaps, references), tasks, listener)
    _indexes.cache_clear()
    _known.cache_clear()
    return np.concatenate(found)


@lru_cache(maxsize=1)
def _indexes(references: _References, device: torch.device) -> tuple[InvertedFile, InvertedFile]:
    features = [
        samples.features.read(range(len(samples.rows)), device) for samples in references.sets
    ]
    by_outline = InvertedFile(outlines(references.images.grey).to(device))
    return InvertedFile(torch.cat(features)), by_outline


def _candidates(references: _References, queries: _Queries, device: torch.device) -> np.ndarray:
    """[P, 2]: a query's number and a reference's."""
    by_features, by_outline = _indexes(references, device)
    itself = int(queries.rows[0] in references.rows)  # A held-out image is its own nearest.
    nearest = np.hstack(
        [
            by_features.nearest(
                queries.features.read(queries.stored, device), BY_FEATURES + itself
            ),
            by_outline.nearest(outlines(queries.images.grey).to(device), BY_OUTLINE + itself),
        ]
    )
    asking, ranks = np.nonzero((nearest >= 0) & (references.rows[nearest] != queries.rows[:, None]))
    return np.unique(np.stack([asking, nearest[asking, ranks]], 1), axis=0)


def _overlaps(references: _References, queries: _Queries, worker: WorkerContext) -> np.ndarray:
    pairs = _candidates(references, queries, worker.world.device)
    first, second = queries.images[pairs[:, 0]], references.images[pairs[:, 1]]
    contents = np.stack([first.contents, second.contents], 1)
    keys = np.array([sample_id(pair.tobytes()) for pair in contents], np.int64)
    starts: dict[int, Placement] = {}

    def place(chosen: np.ndarray) -> list[float]:
        new = [at for at in chosen.tolist() if at not in starts]
        starts.update(zip(new, best_placements(first.grey[new], second.grey[new]), strict=True))
        return [starts[at].correlation for at in chosen]

    def align(chosen: np.ndarray) -> list[Sequence[float]]:
        place(chosen)
        files = zip(chosen, first[chosen].read(), second[chosen].read(), strict=True)
        found = (overlap(Picture(a).image, Picture(b).image, starts[at]) for at, a, b in files)
        return [shared or [np.nan] * len(Overlap._fields) for shared in found]

    correlations = _recalled(references, "placed", keys, np.arange(len(keys)), place).ravel()
    best = np.zeros(len(queries.rows))
    np.maximum.at(best, pairs[:, 0], correlations)
    needed = best[pairs[:, 0]].clip(MIN_CORRELATION, HIGH_CORRELATION)
    likely = np.flatnonzero(correlations >= needed)
    results = _recalled(references, "aligned", keys, likely, align)
    found = [
        (queries.rows[query], references.rows[reference], *result)
        for (query, reference), result in zip(pairs[likely], results, strict=True)
        if not np.isnan(result[0])
    ]
    worker.report(Event(len(queries.rows)))
    return np.array(found, OVERLAPS)


def _recalled(
    references: _References,
    step: str,
    keys: np.ndarray,
    wanted: np.ndarray,
    compute: Callable[[np.ndarray], Sequence[object]],
) -> np.ndarray:
    """Return a step's results for the `wanted` pairs, computing and storing those that are new."""
    keys, (known, values) = keys[wanted], _known(references, step)
    places = np.searchsorted(known, keys)
    is_new = places == np.searchsorted(known, keys, "right")
    results = np.empty((len(keys), _WIDTHS[step]), np.float32)
    results[~is_new] = values[places[~is_new]]
    if is_new.any():
        results[is_new] = np.array(compute(wanted[is_new])).reshape(-1, _WIDTHS[step])
        FeatureCache(references.memory / step).add(keys[is_new], results[is_new])
    return results


@lru_cache(maxsize=len(_WIDTHS))
def _known(references: _References, step: str) -> tuple[np.ndarray, np.ndarray]:
    """The sorted keys of the pairs that have been through a step, and their results."""
    cache = FeatureCache(references.memory / step)
    rows, chunks = cache.find(keys := cache.keys()).read()
    values = np.concatenate([np.empty((0, _WIDTHS[step]), np.float32), *chunks])
    return keys, values[np.argsort(rows)]
