"""Values that were computed from images, such as features, by a hash of the images' bytes.

They outlive names, labels and shards, so only a set's new pictures cost any work.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from weakshot.data_pipes.samples import sample_id
from weakshot.data_pipes.storage.files import replacing
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.remote import CONNECTIONS
from weakshot.data_pipes.threads import prefetch_map

_KEYS, _FEATURES = ".keys.npy", ".features.npy"


@dataclass(frozen=True)
class CachedRows:
    """Some rows of a cache's segments, which any worker can read."""

    files: Sequence[Location]
    segments: np.ndarray
    """[N]: each row's index in `files`."""
    rows: np.ndarray
    """[N]: its row in that file."""

    def between(self, start: int, stop: int) -> "CachedRows":
        used, segments = np.unique(self.segments[start:stop], return_inverse=True)
        return CachedRows([self.files[number] for number in used], segments, self.rows[start:stop])

    def read(self) -> tuple[np.ndarray, Iterator[np.ndarray]]:
        """Return the order [N] in which the rows come, and chunks [n, D] that hold them."""
        order = np.argsort(self.segments, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(self.segments[order])) + 1)

        def load(group: np.ndarray) -> np.ndarray:
            return _load(self.files[self.segments[group[0]]])[self.rows[group]]

        wanted = filter(len, groups)
        return order, prefetch_map(load, wanted, threads=CONNECTIONS // 2, depth=CONNECTIONS)


@dataclass(frozen=True)
class FeatureCache:
    """A folder of segments, each a file of values [n, D] and one of their hashes [n].

    Any number of workers and runs may add to it at once.
    """

    folder: Location

    def add(self, keys: np.ndarray, features: np.ndarray) -> None:
        """Store a segment. Its keys are written last, and mark it as whole."""
        for suffix, values in ((_FEATURES, features), (_KEYS, keys)):
            with replacing(self._file(keys, suffix)) as scratch, scratch.open("wb") as file:
                np.save(file, values)

    def has(self, keys: np.ndarray) -> bool:
        """Whether a segment of exactly these keys is stored."""
        return self._file(keys, _KEYS).exists()

    def keys(self) -> np.ndarray:
        """Return all stored keys, sorted."""
        return np.unique(np.concatenate([np.empty(0, np.int64), *self._segments()]))

    def lacks(self, keys: np.ndarray) -> np.ndarray:
        """Return a mask [N] of the first occurrence of each key that is not stored."""
        distinct, firsts = np.unique(keys, return_index=True)
        mask = np.zeros(len(keys), bool)
        mask[firsts[_positions(distinct, self._segments()) < 0]] = True
        return mask

    def find(self, keys: np.ndarray) -> "CachedRows":
        """Return where the values of stored `keys` [N] are."""
        segments = self._segments()
        positions, starts = _positions(keys, segments), np.cumsum([0, *map(len, segments)])
        assert (positions >= 0).all()
        numbers = np.searchsorted(starts, positions, "right") - 1
        files = [self._file(segment, _FEATURES) for segment in segments]
        return CachedRows(files, numbers, positions - starts[numbers])

    def _segments(self) -> list[np.ndarray]:
        files: list[Location] = [*self.folder.glob(f"*{_KEYS}")]
        files.sort(key=str)
        return [*prefetch_map(_load, files, threads=CONNECTIONS, depth=2 * CONNECTIONS)]

    def _file(self, keys: np.ndarray, suffix: str) -> Location:
        return self.folder / f"{sample_id(keys.tobytes()):016x}{suffix}"


def _positions(keys: np.ndarray, segments: list[np.ndarray]) -> np.ndarray:
    """Each key's first position in the segments laid end to end, or -1."""
    if not segments:
        return np.full(len(keys), -1)
    stored, firsts = np.unique(np.concatenate(segments), return_index=True)
    at = np.searchsorted(stored, keys).clip(max=len(stored) - 1)
    return np.where(stored[at] == keys, firsts[at], -1)


def _load(path: Location) -> np.ndarray:
    return np.load(io.BytesIO(path.read_bytes()))
