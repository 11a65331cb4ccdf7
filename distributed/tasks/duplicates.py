"""The search for copies, as tasks for the workers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from weakshot.core.scoring.duplicates import SKETCH_SIDE
from weakshot.core.scoring.duplicates.copies import group_copies
from weakshot.core.scoring.duplicates.sketches import PASSES, joined, look_alikes
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.storage.locations import Location, read_range
from weakshot.data_pipes.storage.remote import CONNECTIONS, Remote
from weakshot.data_pipes.threads import prefetch_map
from weakshot.distributed.runtime.devices import WorkerContext
from weakshot.distributed.workers.base import Workers

TASK_IMAGES = 1024
"""A few seconds' work. It also bounds the look-alikes that are compared with one another."""


@dataclass(frozen=True)
class StoredImages:
    """Some packed images: enough to compare their sketches, and to read any of them."""

    paths: np.ndarray
    """[N]: the location of each image's shard."""
    spans: np.ndarray
    """[N, 2]: the offset and the length."""
    sketches: np.ndarray
    contents: np.ndarray
    """[N]: a hash of each one's bytes."""

    @classmethod
    def of(cls, manifest: Manifest) -> "StoredImages":
        """Describe all of a manifest's images, reading their sketches from disk."""
        paths = np.array([shard.path for shard in manifest.shards], object)
        spans = np.stack([manifest.column("offset"), manifest.column("length")], 1)
        contents = manifest.column("content")
        return cls(paths[manifest.column("shard")], spans, manifest.sketches(), contents)

    def __getitem__(self, rows: np.ndarray) -> "StoredImages":
        return StoredImages(
            self.paths[rows], self.spans[rows], self.sketches[rows], self.contents[rows]
        )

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
