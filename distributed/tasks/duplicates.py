"""The search for copies and for edits of held-out images, as tasks for the workers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from weakshot.core.progress import Event, Listener
from weakshot.core.scoring.duplicates import SKETCH_SIDE
from weakshot.core.scoring.duplicates.candidates import InvertedFile, outlines
from weakshot.core.scoring.duplicates.copies import Picture, group_copies
from weakshot.core.scoring.duplicates.edits import overlap
from weakshot.core.scoring.duplicates.placement import best_placements
from weakshot.core.scoring.duplicates.scenes import OVERLAPS
from weakshot.core.scoring.duplicates.sketches import PASSES, joined, look_alikes
from weakshot.data_pipes.loader.features import UnitRows
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.storage.locations import Location, read_range
from weakshot.data_pipes.storage.remote import CONNECTIONS, Remote
from weakshot.data_pipes.threads import prefetch_map
from weakshot.distributed.runtime.devices import WorkerContext
from weakshot.distributed.workers.base import Workers

TASK_IMAGES = 1024
"""A few seconds' work. It also bounds the look-alikes that are compared with one another."""
BY_FEATURES, BY_OUTLINE = 2, 2
"""How many held-out images each kind of search proposes for an image."""
MIN_CORRELATION, HIGH_CORRELATION = 0.5, 0.8
"""Thresholds on the correlation of two sketches, for a pair to be worth aligning.

An image's best candidate needs the first, and any other the second. A deep crop or a turn of 8°
falls to the first. Nineteen in twenty strangers stay below the second.
"""


@dataclass(frozen=True)
class StoredImages:
    """Some packed images: enough to compare their sketches, and to read any of them."""

    paths: np.ndarray
    """[N]: the location of each image's shard."""
    spans: np.ndarray
    """[N, 2]: the offset and the length."""
    sketches: np.ndarray

    @classmethod
    def of(cls, manifest: Manifest) -> "StoredImages":
        """Describe all of a manifest's images, reading their sketches from disk."""
        paths = np.array([shard.path for shard in manifest.shards], object)
        spans = np.stack([manifest.column("offset"), manifest.column("length")], 1)
        return cls(paths[manifest.column("shard")], spans, manifest.sketches())

    def __getitem__(self, rows: np.ndarray) -> "StoredImages":
        return StoredImages(self.paths[rows], self.spans[rows], self.sketches[rows])

    @property
    def grey(self) -> np.ndarray:
        """[N, SKETCH_SIDE, SKETCH_SIDE]: the grey part of the sketches."""
        return self.sketches[:, : SKETCH_SIDE**2].reshape(-1, SKETCH_SIDE, SKETCH_SIDE)

    def read(self) -> Iterator[bytes]:
        """Yield each image's JPEG bytes, in order."""

        def read(image: tuple[Location, list[int]]) -> bytes:
            return read_range(image[0], *image[1])

        images = zip(self.paths, self.spans.tolist(), strict=True)
        if any(isinstance(path, Remote) for path in self.paths):
            return prefetch_map(read, images, threads=CONNECTIONS, depth=2 * CONNECTIONS)
        return map(read, images)


def find_copies(workers: Workers, images: StoredImages, ranks: np.ndarray) -> np.ndarray:
    """Group the images that are copies, and return the row of each one's group leader, [N].

    The leader is the member that is lowest in `ranks` [N]. An image with no copy leads itself.
    """
    count = len(ranks)
    # The passes' sets are joined, so their split changes nothing.
    shares = np.array_split(np.arange(PASSES), min(PASSES, workers.count))
    links = workers.map(partial(_link_look_alikes, images.sketches), shares)
    blocks = [*_blocks(joined(count, np.concatenate(links)), ranks, images)]
    ends = np.cumsum([len(rows) for rows in blocks], dtype=np.int64)
    cuts = [0, *np.flatnonzero(np.diff(ends // TASK_IMAGES)) + 1, len(blocks)]
    tasks = [[images[rows] for rows in blocks[a:b]] for a, b in pairwise(cuts) if a < b]
    found = (firsts for task in workers.map(_group_blocks, tasks) for firsts in task)
    leaders = np.arange(count)
    for rows, firsts in zip(blocks, found, strict=True):
        leaders[rows] = rows[firsts]
    return leaders


def _link_look_alikes(
    sketches: np.ndarray, passes: np.ndarray, worker: WorkerContext
) -> np.ndarray:
    firsts = look_alikes(sketches, passes.tolist())
    rows = np.flatnonzero(firsts != np.arange(len(firsts)))
    return np.stack([firsts[rows], rows], 1)


def _blocks(sets: np.ndarray, ranks: np.ndarray, images: StoredImages) -> Iterator[np.ndarray]:
    """The rows of each set of look-alikes, by rank.

    A large set is cut by brightness, which copies share. Its first image joins every block, so a
    placeholder stays one group however often it occurs.
    """
    rows = np.flatnonzero(np.bincount(sets)[sets] > 1)
    rows = rows[np.lexsort((ranks[rows], sets[rows]))]
    for members in np.split(rows, np.flatnonzero(np.diff(sets[rows])) + 1) if len(rows) else ():
        first, rest = members[0], members[1:]
        brightness = images.sketches[rest].sum(1)
        limits = np.sort(brightness)[TASK_IMAGES::TASK_IMAGES]
        blocks = np.searchsorted(limits, brightness, "right")
        yield from (np.append(first, rest[blocks == block]) for block in np.unique(blocks))


def _group_blocks(blocks: list[StoredImages], worker: WorkerContext) -> list[np.ndarray]:
    return [group_copies([*block.read()], block.sketches) for block in blocks]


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


def find_overlaps(
    workers: Workers,
    images: StoredImages,
    sets: Sequence[Embedded],
    held_out: Sequence[Embedded],
    name: str,
    listener: Listener,
) -> np.ndarray:
    """Find the pairs of an image and a held-out image that show one picture, at least in part.

    Args:
        workers: Run the search.
        images: All images, which the `rows` of both kinds of set index.
        sets: The sets whose images are checked.
        held_out: The sets that they are checked against.
        name: Unique to `held_out`. Workers cache their search index under it.
        listener: Is told of the images that have been checked.

    Returns:
        A structured array of the dtype OVERLAPS, with an entry for each pair.
    """
    rows = np.concatenate([embedded.rows for embedded in held_out])
    references, tasks = _References(name, held_out, rows, images[rows]), []
    for features, rows in sets:
        for start in range(0, len(rows), TASK_IMAGES):
            part = rows[start : start + TASK_IMAGES]
            tasks.append(_Queries(features, range(start, start + len(part)), part, images[part]))
    found = workers.map(partial(_overlaps, references), tasks, listener)
    _indexes.cache_clear()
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
    starts = best_placements(queries.images.grey[pairs[:, 0]], references.images.grey[pairs[:, 1]])
    correlations, best = np.array([s.correlation for s in starts]), np.zeros(len(queries.rows))
    np.maximum.at(best, pairs[:, 0], correlations)
    needed = best[pairs[:, 0]].clip(MIN_CORRELATION, HIGH_CORRELATION)
    likely = np.flatnonzero(correlations >= needed)
    files = (queries.images[pairs[likely, 0]].read(), references.images[pairs[likely, 1]].read())
    found = []
    for at, first, second in zip(likely, *files, strict=True):
        if shared := overlap(Picture(first).image, Picture(second).image, starts[at]):
            found.append((queries.rows[pairs[at, 0]], references.rows[pairs[at, 1]], *shared))
    worker.report(Event(len(queries.rows)))
    return np.array(found, OVERLAPS)
