"""Which rows make up each batch. Every sampler is a pure function of its seed and the step."""

from itertools import pairwise
from typing import Protocol

import numpy as np

from weakshot.core.rng import generator

BLOCK_IMAGES = 128
"""The consecutive images that are fetched in one read."""
WINDOW_BLOCKS = 2
"""The blocks that a lane shuffles together, and so keeps in memory at once."""
MAX_LANES = 64
"""Every lane has a window open, so this bounds the reader's memory."""
WINDOW_ROWS = 1 << 17
"""The stored features that are read at once: 128 MiB at a width of 512."""
RUN_ROWS = 16
"""The consecutive features of one read. Past 16 kB, the copying costs more than the call."""


class Sampler(Protocol):
    """Gives, by `rows(step)`, the data set's rows [size] that make up a global batch."""

    size: int
    """The samples in a batch, over all ranks."""
    count: int
    """The samples in an epoch."""
    streams: bool
    """Whether rows that are stored together are wanted together, so whole blocks are worth it."""

    def rows(self, step: int) -> np.ndarray: ...


class Epochs:
    """Every row once an epoch. Epochs run on end to end, so all batches have the same size."""

    streams = False

    def __init__(self, count: int, size: int, seed: int) -> None:
        self.count, self.size, self.seed = count, min(size, count), seed
        self._orders: dict[int, np.ndarray] = {}

    def rows(self, step: int) -> np.ndarray:
        """Return the rows [size] of the batch at `step`, which may straddle two epochs."""
        epoch, start = divmod(step * self.size, self.count)
        rows = self._cached(epoch)[start : start + self.size]
        if len(rows) < self.size:
            rows = np.concatenate([rows, self._cached(epoch + 1)[: self.size - len(rows)]])
        return rows

    def _cached(self, epoch: int) -> np.ndarray:
        if epoch not in self._orders:
            kept = {key: order for key, order in self._orders.items() if key == epoch - 1}
            self._orders = kept | {epoch: self._order(generator(self.seed, "epoch", epoch), epoch)}
        return self._orders[epoch]

    def _order(self, rng: np.random.Generator, epoch: int) -> np.ndarray:
        return rng.permutation(self.count)


class Windows(Epochs):
    """Epochs over stored features, in an order that lets a large set be read in runs.

    An epoch shuffles the runs, and then the rows within each window of WINDOW_ROWS samples. Windows
    count from the first step, as `Stream` reads them. A set that fits one is shuffled freely.
    """

    def _order(self, rng: np.random.Generator, epoch: int) -> np.ndarray:
        if self.count <= WINDOW_ROWS:
            return rng.permutation(self.count)
        runs = rng.permutation(-(-self.count // RUN_ROWS))
        order = (runs[:, None] * RUN_ROWS + np.arange(RUN_ROWS)).ravel()
        order = order[order < self.count]
        cuts = range(-epoch * self.count % WINDOW_ROWS, self.count, WINDOW_ROWS)
        for window in np.split(order, cuts):
            rng.shuffle(window)
        return order


class Lanes(Epochs):
    """Epochs in an order that reads each block of images about once.

    An epoch deals the shuffled blocks to lanes, and a lane shuffles within a window of its blocks.
    A batch draws on the lanes in turn and is sorted by lane, so a rank, which takes a run of the
    batch, keeps to its own lanes. Their number depends on the data, never on the ranks.
    """

    streams = True

    def __init__(self, shard_counts: list[int], size: int, seed: int) -> None:
        super().__init__(sum(shard_counts), size, seed)
        self._starts = block_starts(shard_counts)
        # The open windows cover at most a sixteenth of a large set, which bounds the cache.
        wanted = min(MAX_LANES, self.size, max(4, len(self._starts) // (16 * WINDOW_BLOCKS)))
        # A power of two, so that the usual numbers of ranks divide the lanes evenly.
        self.lanes = 1 << (wanted.bit_length() - 1)

    def rows(self, step: int) -> np.ndarray:
        rows, start = super().rows(step), step * self.size % self.count
        if start + self.size <= self.count and not self.size % self.lanes:  # Nearly always.
            return np.roll(rows.reshape(-1, self.lanes), start % self.lanes, 1).T.ravel()
        lanes = (start + np.arange(self.size)) % self.count % self.lanes
        return rows[np.argsort(lanes, kind="stable")]

    def _order(self, rng: np.random.Generator, epoch: int) -> np.ndarray:
        bounds = self._starts
        blocks = rng.permutation(len(bounds) - 1)
        dealt = np.concatenate([np.arange(bounds[block], bounds[block + 1]) for block in blocks])
        windows = np.repeat(np.arange(len(blocks)) // WINDOW_BLOCKS, np.diff(bounds)[blocks])
        order, start = np.empty_like(dealt), 0
        for lane in range(self.lanes):
            span = slice(start, start + len(order[lane :: self.lanes]))
            shuffled = np.argsort(windows[span] + rng.random(span.stop - span.start))
            order[lane :: self.lanes] = dealt[span][shuffled]
            start = span.stop
        return order


class ClassBatches:
    """Batches of `size` rows drawn evenly from `classes` random classes (SimTrans, section 4.1).

    A small class repeats rows, and rows labelled -1 are never drawn. `purpose` names the random
    stream, so that two samplers with one seed differ.
    """

    streams = False

    def __init__(
        self, labels: np.ndarray, size: int, classes: int, seed: int, purpose: str
    ) -> None:
        self.size, self.seed, self.purpose = size, seed, purpose
        order = np.argsort(labels, kind="stable")
        order = order[labels[order] >= 0]
        self.count = len(order)
        self._members = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
        self.classes = min(classes, len(self._members))

    def rows(self, step: int) -> np.ndarray:
        rng = generator(self.seed, self.purpose, step)
        chosen = rng.choice(len(self._members), self.classes, replace=False)
        shares = np.diff(np.arange(self.classes + 1) * self.size // self.classes)
        drawn = []
        for index, share in zip(chosen, shares, strict=True):
            members = self._members[index]
            distinct = rng.choice(members, min(share, len(members)), replace=False)
            drawn.append(np.resize(distinct, share))
        return np.concatenate(drawn)


def block_starts(shard_counts: list[int]) -> np.ndarray:
    """Return the first row of every block, followed by the total. No block crosses a shard."""
    firsts = np.cumsum([0, *shard_counts])
    starts = [np.arange(a, b, BLOCK_IMAGES) for a, b in pairwise(firsts)]
    return np.concatenate([*starts, firsts[-1:]])


def steps_for(epochs: int, sampler: Sampler) -> int:
    """Return the number of steps that cover `epochs` passes, rounded up."""
    return -(-epochs * sampler.count // sampler.size)
