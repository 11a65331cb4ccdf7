"""Reading encoded images out of shards, by whole blocks or one by one."""

import threading
from collections import OrderedDict
from concurrent.futures import Future

import numpy as np

from weakshot.core.errors import UsageError
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.samplers import block_starts

CACHE_BYTES = 2 << 30


class ShardReader:
    """Safe to share between threads. A block is dropped once each of its images has been read."""

    def __init__(self, manifest: Manifest, *, blocks: bool, cache_bytes: int = CACHE_BYTES) -> None:
        self._paths = [shard.path for shard in manifest.shards]
        self._shard, self._offset, self._length = (
            manifest.column(name) for name in ("shard", "offset", "length")
        )
        self._starts = block_starts([shard.count for shard in manifest.shards])
        self._blocks = blocks
        block_bytes = max(1, int(self._length.sum(dtype=np.int64)) // max(1, len(self._starts) - 1))
        self._capacity = max(1, cache_bytes // block_bytes)
        self._cache: OrderedDict[int, Future[np.ndarray]] = OrderedDict()
        self._unread: dict[int, int] = {}
        self._lock = threading.Lock()

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        """The bytes of each row's image, as uint8 arrays."""
        if not self._blocks:
            return [self._fetch(row, row) for row in rows]
        images = []
        for row, block in zip(rows, np.searchsorted(self._starts, rows, "right") - 1, strict=True):
            start = self._offset[row] - self._offset[self._starts[block]]
            images.append(self._block(block)[start : start + self._length[row]])
        return images

    def _block(self, block: int) -> np.ndarray:
        first, stop = self._starts[block : block + 2]
        with self._lock:
            missing = block not in self._cache
            if missing:
                self._cache[block], self._unread[block] = Future(), stop - first
            data = self._cache[block]
            self._cache.move_to_end(block)
            self._unread[block] -= 1
            if not self._unread[block]:
                del self._cache[block], self._unread[block]
            elif len(self._cache) > self._capacity:
                del self._unread[self._cache.popitem(last=False)[0]]
        if missing:
            try:
                data.set_result(self._fetch(first, stop - 1))
            except Exception as error:  # Every thread that waits for this block must see it.
                data.set_exception(error)
        return data.result()

    def _fetch(self, first: int, last: int) -> np.ndarray:
        path, start = self._paths[self._shard[first]], self._offset[first]
        data = np.empty(self._offset[last] + self._length[last] - start, np.uint8)
        with path.open("rb") as file:
            file.seek(start)
            if file.readinto(data.data) != len(data):
                raise UsageError(f"{path} is cut short. Delete its folder and pack again.")
        return data
