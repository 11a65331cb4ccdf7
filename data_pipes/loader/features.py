"""The feature store: half-precision rows grouped by class, so that a class is one read."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, BinaryIO

import numpy as np
import torch

from weakshot.core.errors import UsageError
from weakshot.core.ops.transfer import to_device
from weakshot.data_pipes.samples import IDENTITY, Samples
from weakshot.data_pipes.storage.cache import open_whole
from weakshot.data_pipes.storage.files import (
    read_json,
    read_table,
    replacing,
    write_json,
    write_table,
)
from weakshot.data_pipes.storage.locations import Location, open_binary
from weakshot.data_pipes.storage.remote import Remote

FEATURES_VERSION = 1
CHUNK_ROWS = 16_384
_PIECE_ROWS = 256
_WRITE_BYTES = 64 << 20
"""The features that are regrouped at once: at 1,000 classes, 64 kB a write."""


@dataclass(frozen=True)
class FeatureFile:
    """A .npy file of float16 features [N, D].

    Rows are read and never memory-mapped, so they leave the process's memory after use.
    """

    path: Location

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """Read scattered rows as float16 [n, D]. A remote file is first copied to this node."""
        start, width = self._layout
        with (
            nullcontext(_held(self))
            if isinstance(self.path, Remote)
            else self.path.open("rb", 0) as file
        ):
            number, size = file.fileno(), 2 * width
            parts = [os.pread(number, size, start + row * size) for row in rows.tolist()]
        return np.frombuffer(bytearray().join(parts), np.float16).reshape(len(rows), width)

    def read(self, rows: range) -> np.ndarray:
        """Read consecutive rows as float32 [n, D]."""
        return torch.from_numpy(self.read_half(rows)).float().numpy()

    def read_half(self, rows: range) -> np.ndarray:
        """Read consecutive rows as float16 [n, D], fetching only that range of a remote file."""
        start, width = self._layout
        offset, count = start + rows.start * width * 2, len(rows) * width
        if isinstance(self.path, Remote):
            values = np.frombuffer(bytearray(self.path.read_range(offset, 2 * count)), np.float16)
        else:
            values = np.fromfile(self.path, np.float16, count, offset=offset)
        return values.reshape(len(rows), width)

    @cached_property
    def _layout(self) -> tuple[int, int]:
        """Where the rows start, and their width."""
        with open_binary(self.path, buffer=4096) as file:
            np.lib.format.read_magic(file)
            shape = np.lib.format.read_array_header_1_0(file)[0]
            return file.tell(), shape[1]


@lru_cache(maxsize=8)
def _held(features: FeatureFile) -> BinaryIO:
    """Kept open, so that eviction from the cache cannot cost a download at every step."""
    return open_whole(features.path)


@dataclass(frozen=True)
class UnitRows:
    """A file's rows, with `centre` [D] subtracted and then scaled to unit length."""

    file: FeatureFile
    centre: np.ndarray

    def read(self, rows: range, device: torch.device) -> torch.Tensor:
        """Read consecutive rows as float32 [n, D] on `device`."""
        values = to_device(self.file.read_half(rows), device).float()
        values -= to_device(self.centre.copy(), device)
        return values.div_(values.norm(dim=1, keepdim=True).clamp_min(1e-12))


@dataclass(frozen=True)
class FeatureStore(Samples):
    """Samples sorted by class. Within a class they keep the order in which they were written."""

    file: FeatureFile
    counts: list[int]
    """The number of rows of each of `classes`."""
    mean: np.ndarray
    fingerprint: str

    def class_rows(self) -> list[range]:
        """The rows of each of `classes`."""
        stops = np.cumsum(self.counts).tolist()
        return [range(stop - count, stop) for stop, count in zip(stops, self.counts, strict=True)]

    def balanced_mean(self, counted: np.ndarray) -> np.ndarray:
        """Return the mean [D] of the classes' means, over the rows of the mask `counted` [N].

        About the plain mean, a dominant class would have no direction.
        """
        labels = np.repeat(np.arange(len(self.counts)), self.counts)
        weights = (counted / np.bincount(labels, counted).clip(1)[labels]).astype(np.float32)
        total = sum((weights[rows] @ chunk for rows, chunk in self.chunks()), 0.0 * self.mean)
        return (total / max(1, weights.sum())).astype(np.float32)

    def chunks(self, size: int = CHUNK_ROWS) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield all features in order, as a slice of the rows and their float32 values [n, D]."""
        for rows, half in self.half_chunks(size):
            yield rows, torch.from_numpy(half).float().numpy()

    def half_chunks(self, size: int = CHUNK_ROWS) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the same as `chunks`, in the stored float16."""
        for start in range(0, len(self), size):
            rows = range(start, min(start + size, len(self)))
            yield slice(rows.start, rows.stop), self.file.read_half(rows)


def write_features(
    folder: Location,
    samples: Samples,
    chunks: Iterable[np.ndarray],
    width: int,
    fingerprint: str,
    arrival: np.ndarray | None = None,
) -> None:
    """Write a feature store, regrouping the rows by class with few of them in memory at a time.

    Args:
        folder: Where the store goes. `open_features` reads it from there.
        samples: The ids, sources and labels.
        chunks: Arrays [n, width] that together hold the samples' features, in their order.
        width: The feature width D.
        fingerprint: Identifies the features to the stages that depend on them.
        arrival: The samples' rows [N] in the order of `chunks`, if that is another order.
    """
    labels = samples.labels(samples.classes)
    order = np.argsort(labels, kind="stable")
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order))
    names = samples.table["source"]
    if arrival is not None:
        positions, names = positions[arrival], names.take(arrival)
    total, done = torch.zeros(width, dtype=torch.float64), 0

    def checked() -> Iterator[np.ndarray]:
        seen = 0
        for chunk in chunks:
            # Pieces that fit the cache make these passes several times as fast.
            for piece in np.split(chunk, range(_PIECE_ROWS, len(chunk), _PIECE_ROWS)):
                half = check_half(piece, names[seen:])
                total.add_(torch.from_numpy(half).float().double().sum(0))
                seen += len(half)
                yield half

    with replacing(folder / "features.npy") as scratch, scratch.open("wb") as file:
        header = {"descr": "<f2", "fortran_order": False, "shape": (len(samples), width)}
        np.lib.format.write_array_header_1_0(file, header)
        start = file.tell()
        for half in _gathered(checked(), max(1, _WRITE_BYTES // (2 * width))):
            # Rows of one class that arrive together are mostly neighbours, and so one write.
            targets = positions[done : done + len(half)]
            by_position = np.argsort(targets)
            cuts = np.flatnonzero(np.diff(targets[by_position]) != 1) + 1
            for run in np.split(by_position, cuts):
                file.seek(start + int(targets[run[0]]) * width * 2)
                file.write(half.take(run, 0).data)
            done += len(half)
        assert done == len(samples)
    write_table(folder / "index.parquet", samples.table.select(IDENTITY).take(order))
    about = {"counts": np.bincount(labels).tolist(), "mean": (total / done).tolist()}
    write_json(folder / "features.json", FEATURES_VERSION, about | {"fingerprint": fingerprint})


def _gathered(pieces: Iterable[np.ndarray], rows: int) -> Iterator[np.ndarray]:
    """Join pieces into runs of about `rows`, in one buffer that each run overwrites."""
    buffer, filled = None, 0
    for piece in pieces:
        if buffer is None:
            buffer = np.empty((rows + _PIECE_ROWS, piece.shape[1]), piece.dtype)
        buffer[filled : filled + len(piece)] = piece
        if (filled := filled + len(piece)) >= rows:
            yield buffer[:filled]
            filled = 0
    if buffer is not None and filled:
        yield buffer[:filled]


def open_features(folder: Location) -> FeatureStore:
    """Open a store that `write_features` wrote. The features themselves stay on disk."""
    about = read_json(folder / "features.json", FEATURES_VERSION)
    return FeatureStore(
        read_table(folder / "index.parquet"),
        FeatureFile(folder / "features.npy"),
        about["counts"],
        np.array(about["mean"], np.float32),
        about["fingerprint"],
    )


def pooled_mean(stores: Sequence[FeatureStore]) -> np.ndarray:
    """Return the mean feature [D] over all rows of the stores."""
    means, sizes = [store.mean for store in stores], [len(store) for store in stores]
    return np.average(means, axis=0, weights=sizes).astype(np.float32)


class JoinedFeatures:
    """Several stores as one `Column` of float16 features.

    Each part is a store and some samples that it holds. Rows are numbered through the parts'
    samples in their order, and not in the stores' order.
    """

    def __init__(self, parts: Sequence[tuple[FeatureStore, Samples]]) -> None:
        self._files = [store.file for store, _ in parts]
        self._rows = np.concatenate([store.rows_of(samples) for store, samples in parts])
        self._stops = np.cumsum([len(samples) for _, samples in parts])
        self._width = len(parts[0][0].mean)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        owners = np.searchsorted(self._stops, rows, "right")
        values = np.empty((len(rows), self._width), np.float16)
        for index, file in enumerate(self._files):
            in_file = owners == index
            values[in_file] = file[self._rows[rows[in_file]]]
        return values


def check_half(chunk: np.ndarray, names: Sequence[object], where: str = "") -> np.ndarray:
    """Convert features [n, D] to float16, refusing any row that does not survive it.

    A row fails if it is not finite or rounds to all zeros. The `UsageError` calls it by its entry
    in `names`, after the prefix `where`.
    """
    is_half = chunk.dtype == np.float16
    given = np.array(chunk, np.float16 if is_half else np.float32)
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


def check_matrix(features: Any, name: str) -> np.ndarray:
    """Convert a user's array, tensor or lists to an array [N, D] of finite numbers.

    Anything else raises a `UsageError` that calls the argument `name`.
    """
    if isinstance(features, torch.Tensor):
        features = features.detach().cpu().float()
    try:
        values = np.asarray(features)
    except ValueError as error:
        raise UsageError(f"The rows of {name} must all have one width.") from error
    if values.ndim != 2 or values.dtype.kind not in "fiub" or not values.size:
        raise UsageError(f"Give {name} as numbers of shape [N, D], not {list(values.shape)}.")
    if len(bad := np.flatnonzero(~np.isfinite(values).all(1))):
        raise UsageError(f"Row {bad[0]} of {name} holds a NaN or an infinity. Remove it.")
    return values
