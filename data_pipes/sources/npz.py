"""An .npz of `features` [N, D] and `labels` [N] as a source. The features are streamed."""

import hashlib
import tempfile
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from weakshot.core.errors import UsageError
from weakshot.data_pipes.samples import Samples, sample_id, with_labels
from weakshot.data_pipes.storage.files import fingerprint
from weakshot.data_pipes.storage.locations import Location, open_binary

MAX_WIDTH = 65_536
_CHUNK_ROWS, _CHUNK_VALUES = 1 << 14, 1 << 23


@dataclass(frozen=True)
class Archive(Samples):
    """The samples of an .npz, whose features stay in the file until `chunks` reads them.

    A sample's `source` is its row number in the file.
    """

    path: Location
    width: int
    fingerprint: str
    member: str
    """The name of the features' array within the zip."""
    count: int
    """The rows in the file, of which the table may hold only some."""

    def only(self, kept: np.ndarray) -> "Archive":
        """Keep the samples of the mask `kept` [N]."""
        digest = hashlib.sha256(kept.tobytes()).hexdigest()
        table = self.table.filter(kept)
        return replace(self, table=table, fingerprint=fingerprint(self.fingerprint, digest))

    def renamed(self, renames: Mapping[str, str]) -> "Archive":
        """Return the archive with its labels mapped from old name to new."""
        if not renames:
            return self
        table = with_labels(self.table, renames)
        return replace(self, table=table, fingerprint=fingerprint(self.fingerprint, renames))

    def chunks(self) -> Iterator[np.ndarray]:
        """Yield the kept samples' features in order, as arrays [n, D] of the file's dtype."""
        kept, first = np.zeros(self.count, bool), 0
        kept[self.table["source"].cast(pa.int64()).to_numpy()] = True
        for chunk in self._all_chunks():
            mask, first = kept[first : first + len(chunk)], first + len(chunk)
            if mask.any():
                yield chunk if mask.all() else chunk[mask]

    def _all_chunks(self) -> Iterator[np.ndarray]:
        step = min(_CHUNK_ROWS, _CHUNK_VALUES // self.width)
        with _reading(self.path) as archive, archive.open(self.member) as member:
            _, by_columns, dtype = _header(member)
            if by_columns:
                yield from self._by_columns(archive, step)
                return
            for first in range(0, self.count, step):
                rows = min(step, self.count - first)
                data = member.read(rows * self.width * dtype.itemsize)
                yield np.frombuffer(data, dtype).reshape(rows, self.width)

    def _by_columns(self, archive: zipfile.ZipFile, step: int) -> Iterator[np.ndarray]:
        """A transposed array or a data frame is saved by columns, so unpack it to read rows."""
        with tempfile.TemporaryDirectory(prefix="weakshot-") as scratch:
            values = np.load(archive.extract(self.member, scratch), mmap_mode="r")
            for first in range(0, self.count, step):
                yield np.ascontiguousarray(values[first : first + step])


def open_archive(path: Location, *, labelled: bool = True) -> Archive:
    """Check an .npz's shapes and types, and read its labels but not its features."""
    with _reading(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        ending = "_all" * ("features" not in keys)  # As Iscen et al. name them.
        wanted = [f"features{ending}", f"labels{ending}"][: 1 + labelled]
        if not set(wanted) <= set(keys):
            raise UsageError(
                f"{path} holds {', '.join(keys) or 'nothing'}. Save it with "
                "numpy.savez(path, features=features, labels=labels)."
            )
        members = [archive.getinfo(f"{key}.npy") for key in wanted]
        with archive.open(members[0]) as member:
            shape, _, dtype = _header(member)
        if (
            len(shape) != 2
            or dtype.kind not in "fiub"
            or not (shape[0] and 0 < shape[1] <= MAX_WIDTH)
        ):
            raise UsageError(
                f"The features in {path} must be numbers of shape [N, D], with D up to "
                f"{MAX_WIDTH:,}, not {dtype} of shape {list(shape)}."
            )
        names, codes = [""], np.zeros(shape[0], int)
        if labelled:
            names, codes = _labels(archive, members[1], path, shape[0])
    rows = np.arange(shape[0])
    # Each label starts at its own 63-bit hash, so ids survive rows being appended.
    ids = (np.array([sample_id(name) for name in names])[codes] + rows) & (2**63 - 1)
    text = pa.large_string()
    table = pa.table(
        {"id": ids, "source": pa.array(rows).cast(text), "label": pa.array(names, text).take(codes)}
    )
    digest = fingerprint([(m.CRC, m.file_size) for m in members])
    return Archive(table, path, shape[1], digest, members[0].filename, shape[0])


def _labels(
    archive: zipfile.ZipFile, name: zipfile.ZipInfo, path: Location, count: int
) -> tuple[list[str], np.ndarray]:
    """The distinct labels as text, and each row's index among them."""
    with archive.open(name) as member:
        shape, _, dtype = _header(member)
    if dtype.kind not in "fiubUS":
        raise UsageError(
            f"The labels in {path} are {dtype}. Python objects are stored as a pickle, which "
            "weakshot never loads. Save numpy.asarray(labels, dtype=str) instead."
        )
    if shape not in ((count,), (count, 1)):
        raise UsageError(
            f"{path} has {count:,} rows of features, but labels of shape {list(shape)}."
        )
    with archive.open(name) as member:
        values, codes = np.unique(npy.read_array(member).ravel(), return_inverse=True)
    if dtype.kind == "f":
        if len(odd := values[~np.isfinite(values) | (values != np.round(values))]):
            raise UsageError(f"The labels in {path} must be whole numbers or text, not {odd[0]}.")
        values = values.astype(np.int64)
    names = [v.decode() if isinstance(v, bytes) else str(v) for v in values.tolist()]
    return [unicodedata.normalize("NFC", name) for name in names], codes


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    short = npy.read_magic(member) == (1, 0)
    return (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(member)


@contextmanager
def _reading(path: Location) -> Iterator[zipfile.ZipFile]:
    try:
        with open_binary(path) as file, zipfile.ZipFile(file) as archive:
            yield archive
    except UsageError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise UsageError(
            f"{path} is damaged or is not an .npz ({error}). Save or copy it again."
        ) from error
