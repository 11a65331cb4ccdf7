"""Reading encoded images out of shards, by whole blocks or one by one."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from weakshot.data_pipes.loader.samplers import block_starts
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.storage.cache import node_cache
from weakshot.data_pipes.storage.locations import read_range
from weakshot.data_pipes.storage.remote import CONNECTIONS, Remote

CACHE_BYTES = 2 << 30
"""The memory that a reader may hold in blocks that it has fetched but not used up."""


class ShardReader:
    """Reads a manifest's encoded images by row.

    It is safe to share between threads. With `blocks`, it fetches a whole block of consecutive
    images at once, and keeps it in memory until each has been read or `cache_bytes` is exceeded.
    Otherwise it reads images one by one, which suits random access.
    """

    def __init__(self, manifest: Manifest, *, blocks: bool, cache_bytes: int = CACHE_BYTES) -> None:
        self._shards, self._blocks = manifest.shards, blocks
        self._shard, self._offset, self._length = (
            manifest.column(name) for name in ("shard", "offset", "length")
        )
        self._starts = block_starts([shard.count for shard in manifest.shards])
        firsts, lasts = self._starts[:-1], self._starts[1:] - 1
        self._spans = self._offset[lasts] + self._length[lasts] - self._offset[firsts]
        self._capacity = max(1, cache_bytes * len(firsts) // max(1, int(self._spans.sum())))
        self._cache: OrderedDict[int, Future[np.ndarray]] = OrderedDict()
        self._unread: dict[int, int] = {}
        self._lock = threading.Lock()
        self._disk, self._pool = None, None
        if any(isinstance(shard.path, Remote) for shard in manifest.shards):
            self._pool, disk = ThreadPoolExecutor(CONNECTIONS), node_cache()
            # An epoch over more than the cache holds would evict each block before its next use.
            self._disk = disk if self._spans.sum() <= disk.limit else None

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        """The bytes of each row's image, as read-only uint8 arrays."""
        blocks = (np.searchsorted(self._starts, rows, "right") - 1).tolist()
        starts = self._offset[rows] - self._offset[self._starts[blocks]]
        positions = (blocks, starts.tolist(), self._length[rows].tolist())
        if not self._blocks:
            return list((self._pool.map if self._pool else map)(self._fetch, *positions))
        coming = [self._block(block) for block in blocks]  # All are on their way before any wait.
        return [
            block.result()[start : start + length]
            for block, start, length in zip(coming, *positions[1:], strict=True)
        ]

    def _block(self, block: int) -> Future[np.ndarray]:
        """Return a block's bytes as a future, and count one of its images as read."""
        with self._lock:
            missing = block not in self._cache
            if missing:
                self._cache[block] = Future()
                self._unread[block] = self._starts[block + 1] - self._starts[block]
            data = self._cache[block]
            self._cache.move_to_end(block)
            self._unread[block] -= 1
            if not self._unread[block]:
                del self._cache[block], self._unread[block]
            elif len(self._cache) > self._capacity:
                del self._unread[self._cache.popitem(last=False)[0]]
        if missing and self._pool:
            self._pool.submit(self._fill, block, data)
        elif missing:
            self._fill(block, data)
        return data

    def _fill(self, block: int, data: Future[np.ndarray]) -> None:
        try:
            data.set_result(self._fetch(block, 0, int(self._spans[block])))
        except Exception as error:  # Every thread that waits for this block must see it.
            data.set_exception(error)

    def _fetch(self, block: int, start: int, length: int) -> np.ndarray:
        """Bytes of a block, counted from its first image."""
        row = self._starts[block]
        shard = self._shards[self._shard[row]]
        first = int(self._offset[row])
        span = int(self._spans[block])
        if self._disk is None or not isinstance(shard.path, Remote):
            data = read_range(shard.path, first + start, length)
        else:
            key = (shard.path.url, shard.digest, first, span)
            with self._disk.open(
                key, lambda file: file.write(read_range(shard.path, first, span))
            ) as file:
                file.seek(start)
                data = file.read(length)
        return np.frombuffer(data, np.uint8)
