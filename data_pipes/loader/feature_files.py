"""The files of a feature store, which are read as one matrix whose rows are sorted by class.

The samples are cut, in their own order, into parts. Each part is sorted by class and is one .npy
file, so workers can write the parts independently, and a class is one read in each.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from itertools import pairwise
from typing import BinaryIO

import numpy as np
import torch

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.cache import open_whole
from weakshot.data_pipes.storage.files import replacing
from weakshot.data_pipes.storage.locations import Location, open_binary, read_range
from weakshot.data_pipes.storage.remote import CONNECTIONS, Remote
from weakshot.data_pipes.threads import prefetch_map

FIRST_PART = "features.npy"
PART_VALUES = 1 << 27
"""256 MiB, which a writer sorts in memory."""
_PIECE_ROWS = 512
"""Pieces that fit the cache make the passes over them several times as fast."""
_MAX_READ_ROWS = 1 << 15
"""Linux cuts a read short at 2 GiB."""

_Reads = Iterable[tuple[int, int, memoryview]]
"""Each is a part's number, an offset in its file, and the bytes to fill. They are made one at a
time, since a list of thousands would set off the garbage collector."""


def part_path(first: Location, number: int) -> Location:
    return first.parent / f"features-{number}.npy" if number else first


def part_rows(count: int, width: int) -> list[range]:
    """Return the samples of each part."""
    size = max(1, PART_VALUES // width)
    return [range(start, min(count, start + size)) for start in range(0, count, size)]


@dataclass(frozen=True)
class FeatureFile:
    """Features [N, D] in float16.

    Rows are read and never memory-mapped, so they leave the process's memory after use.
    """

    path: Location
    """The first part."""
    counts: np.ndarray | None = field(default=None, compare=False)
    """[parts, classes]: the rows of each. Without it, `path` holds all rows."""

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """Read scattered rows as float16 [n, D]. A remote file is first copied to this node."""
        return self._fetch(*self._locate(rows), self._from_disk)

    def read(self, rows: range) -> np.ndarray:
        """Read consecutive rows as float32 [n, D]."""
        return torch.from_numpy(self.read_half(rows)).float().numpy()

    def read_half(self, rows: range) -> np.ndarray:
        """Read consecutive rows as float16 [n, D], fetching only those of a remote file."""
        parts, offsets = self._locate(np.arange(rows.start, rows.stop))
        if not isinstance(self.path, Remote):
            return self._fetch(parts, offsets, self._from_disk)
        order = np.argsort(parts, kind="stable")  # Then each part takes one request.
        return self._fetch(parts[order], offsets[order], self._from_ranges)[order.argsort()]

    def _fetch(
        self, parts: np.ndarray, offsets: np.ndarray, fill: Callable[[_Reads], int]
    ) -> np.ndarray:
        """Rows that follow one another, both here and in a file, take one read."""
        (start, width), count = self._layout, len(parts)
        values, size = np.empty((count, width), np.float16), 2 * width
        if not count:
            return values
        begins = np.diff((parts << 40) + offsets, prepend=-2) != 1
        begins[::_MAX_READ_ROWS] = True
        firsts, memory = np.flatnonzero(begins), values.data.cast("B")
        bounds = (np.append(firsts, count) * size).tolist()
        targets = (memory[a:b] for a, b in pairwise(bounds))
        positions = (start + offsets[firsts] * size).tolist()
        if fill(zip(parts[firsts].tolist(), positions, targets, strict=True)) < values.nbytes:
            raise UsageError(
                f"The features in {self.path.parent} are cut short. Delete that folder."
            )
        return values

    def _locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's part, and its row in that part's file."""
        rows = rows.astype(np.int64, copy=False)
        if self.counts is None or len(self.counts) == 1:
            return np.zeros_like(rows), rows
        # A run is one class's rows in one part. The matrix is the runs, by class and then by part.
        starts, shifts = self._runs
        runs = np.searchsorted(starts, rows, "right") - 1
        return runs % len(self.counts), rows + shifts[runs]

    @cached_property
    def _runs(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.counts is not None
        sizes, offsets = self.counts.T.ravel(), (self.counts.cumsum(1) - self.counts).T.ravel()
        starts = sizes.cumsum() - sizes
        return starts, offsets - starts

    def _from_disk(self, reads: _Reads) -> int:
        with ExitStack() as stack:

            @cache
            def descriptor(part: int) -> int:
                path = part_path(self.path, part)
                if not isinstance(path, Remote):
                    return stack.enter_context(path.open("rb", 0)).fileno()
                held = _held(self)
                return (held.get(part) or held.setdefault(part, open_whole(path))).fileno()

            return sum(os.preadv(descriptor(part), [target], at) for part, at, target in reads)

    def _from_ranges(self, reads: _Reads) -> int:
        def fill(read: tuple[int, int, memoryview]) -> int:
            part, offset, target = read
            data = read_range(part_path(self.path, part), offset, len(target))
            target[: len(data)] = data
            return len(data)

        return sum(prefetch_map(fill, reads, threads=CONNECTIONS, depth=CONNECTIONS))

    @cached_property
    def _layout(self) -> tuple[int, int]:
        """Where the rows start, and their width. NumPy pads all parts' headers to one length."""
        with open_binary(self.path, buffer=4096) as file:
            np.lib.format.read_magic(file)
            shape = np.lib.format.read_array_header_1_0(file)[0]
            return file.tell(), shape[1]


@lru_cache(maxsize=8)
def _held(features: FeatureFile) -> dict[int, BinaryIO]:
    """The parts are kept open, so that eviction from the cache cannot cost another download."""
    return {}


def write_part(
    path: Location,
    labels: np.ndarray,
    names: Sequence[object],
    chunks: Iterable[np.ndarray],
    width: int,
    arrival: np.ndarray | None = None,
) -> np.ndarray:
    """Write one part, and return the sum [D] of its features in float64.

    Args:
        path: From `part_path`.
        labels: Its samples' classes [n], by number.
        names: What to call each row of `chunks`, if its features are refused.
        chunks: Arrays [m, width] that together hold the samples' features, in their order.
        width: The feature width D.
        arrival: The samples' rows [n] in the order of `chunks`, if that is another order.
    """
    positions = np.empty(len(labels), np.int64)
    positions[np.argsort(labels, kind="stable")] = np.arange(len(labels))
    positions = positions if arrival is None else positions[arrival]
    values, done = np.empty((len(labels), width), np.float16), 0
    for chunk in chunks:
        for piece in np.split(chunk, range(_PIECE_ROWS, len(chunk), _PIECE_ROWS)):
            values[positions[done : done + len(piece)]] = check_half(piece, names[done:])
            done += len(piece)
    assert done == len(labels)
    total = torch.zeros(width, dtype=torch.float64)
    for rows in torch.from_numpy(values).split(_PIECE_ROWS):
        total += rows.sum(0, dtype=torch.float32)
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.save(file, values)
    return total.numpy()


def check_half(chunk: np.ndarray, names: Sequence[object], where: str = "") -> np.ndarray:
    """Convert features [n, D] to float16, refusing any row that does not survive it.

    A row fails if it is not finite or rounds to all zeros. The `UsageError` calls it by its entry
    in `names`, after the prefix `where`.
    """
    is_half = chunk.dtype == np.float16
    given = chunk if is_half else np.array(chunk, np.float32)
    half = given if is_half else torch.from_numpy(given).half().numpy()
    # Without their sign, floats sort as their bits do, and from 0x7C00 up they are not finite.
    largest = (half.view(np.uint16) & 0x7FFF).max(1)
    is_lost = largest == 0
    is_lost[is_lost] = given[is_lost].any(1)
    if len(bad := np.flatnonzero((largest >= 0x7C00) | is_lost)):
        raise UsageError(
            f"The features of {where}{names[int(bad[0])]} are NaN, infinite, or outside half "
            "precision's range (6e-8 to 65,504). Remove or rescale them; if the backbone was "
            "fine-tuned, lower its learning rate."
        )
    return half
