"""Reading encoded images out of shards, by whole blocks or one by one."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from weakshot.data_pipes.loader.samplers import block_starts
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.storage.cache import node_cache
from weakshot.data_pipes.storage.locations import read_range
from weakshot.data_pipes.storage.remote import CONNECTIONS, Remote

CACHE_BYTES = 2 << 30
"""The memory that a reader may hold in blocks that it has fetched but not used up."""
MIN_DENSITY = 1 / 16
"""If the images are less than this share of their blocks' bytes, they are read one by one."""


class ShardReader:
    """Reads a manifest's encoded images by row.

    It is safe to share between threads. With `blocks`, it fetches a whole block of consecutive
    images at once, and keeps it in memory until each has been read or `cache_bytes` is exceeded.
    Otherwise it reads images one by one, which suits random access. Remote blocks also go to the
    node's disk cache, unless they are read only `once`.
    """

    def __init__(
        self,
        manifest: Manifest,
        *,
        blocks: bool,
        cache_bytes: int = CACHE_BYTES,
        once: bool = False,
    ) -> None:
        self._shards = manifest.shards
        self._shard, self._offset, self._length = (
            manifest.column(name) for name in ("shard", "offset", "length")
        )
        self._starts = block_starts([shard.count for shard in manifest.shards])
        firsts, lasts = self._starts[:-1], self._starts[1:] - 1
        self._spans = self._offset[lasts] + self._length[lasts] - self._offset[firsts]
        is_dense = self._length.sum(dtype=np.int64) >= MIN_DENSITY * self._spans.sum()
        self._blocks = blocks and is_dense
        self._capacity = max(1, cache_bytes * len(firsts) // max(1, int(self._spans.sum())))
        self._cache: OrderedDict[int, Future[np.ndarray]] = OrderedDict()
        self._unread: dict[int, int] = {}
        self._lock = threading.Lock()
        self._disk, self._pool = None, None
        if any(isinstance(shard.path, Remote) for shard in manifest.shards):
            self._pool, disk = ThreadPoolExecutor(CONNECTIONS), node_cache()
            # An epoch over more than the cache holds would evict each block before its next use.
            fits = self._spans.sum() <= disk.limit
            self._disk = disk if fits and is_dense and not once else None

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        """The bytes of each row's image, as read-only uint8 arrays."""
        blocks = (np.searchsorted(self._starts, rows, "right") - 1).tolist()
        starts = self._offset[rows] - self._offset[self._starts[blocks]]
        positions = (blocks, starts.tolist(), self._length[rows].tolist())
        if not self._blocks:
            return list((self._pool.map if self._pool else map)(self._fetch, *positions))
        # All are on their way before any wait.
        arrived = {block: data.result() for block, data in self._request(Counter(blocks)).items()}
        return [
            arrived[block][start : start + length]
            for block, start, length in zip(*positions, strict=True)
        ]

    def _request(self, wanted: Mapping[int, int]) -> dict[int, Future[np.ndarray]]:
        """Return blocks' bytes as futures, and count the `wanted` images of each as read."""
        coming, missing = {}, []
        with self._lock:
            for block, count in wanted.items():
                if block not in self._cache:
                    missing.append(block)
                    self._cache[block] = Future()
                    self._unread[block] = int(self._starts[block + 1] - self._starts[block])
                coming[block] = self._cache[block]
                self._cache.move_to_end(block)
                self._unread[block] -= count
                if self._unread[block] <= 0:
                    del self._cache[block], self._unread[block]
                elif len(self._cache) > self._capacity:
                    del self._unread[self._cache.popitem(last=False)[0]]
        for block in missing:
            if self._pool:
                self._pool.submit(self._fill, block, coming[block])
            else:
                self._fill(block, coming[block])
        return coming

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
