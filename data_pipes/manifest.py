"""A packed data set: where each image lies, and what its label is."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from weakshot.core.errors import UsageError
from weakshot.core.scoring.duplicates import SKETCH_BYTES
from weakshot.data_pipes.samples import (
    Samples,
    Skipped,
    with_column,
    with_distinct_ids,
    with_labels,
)
from weakshot.data_pipes.storage.files import fingerprint, read_json, read_table
from weakshot.data_pipes.storage.locations import Location, stat
from weakshot.data_pipes.storage.remote import CONNECTIONS

PACK_VERSION = 1
PACK_MARKER = "pack.json"
SCHEMA = pa.schema(
    [
        ("id", pa.int64()),
        ("source", pa.large_string()),
        ("label", pa.large_string()),
        ("shard", pa.int32()),
        ("offset", pa.int64()),
        ("length", pa.int32()),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("content", pa.int64()),
    ]
)
STORED_SCHEMA = pa.schema([*SCHEMA, ("original", pa.int64()), ("sketch", pa.binary(SKETCH_BYTES))])
"""Sketches are most of a manifest's size, so they stay on disk until they are compared."""
SKIPPED_SCHEMA = pa.schema([("source", pa.string()), ("reason", pa.string())])


@dataclass(frozen=True)
class Shard:
    """A tar file, and how many of the manifest's images lie in it."""

    path: Location
    digest: str
    """Identifies the images that the manifest takes from it, wherever the file lies."""
    count: int


@dataclass(frozen=True)
class Manifest(Samples):
    """A row per image, in the order of the shards and of the images within them."""

    shards: tuple[Shard, ...]
    files: tuple[Location, ...] = ()
    """The Parquet files that hold all these rows with their sketches, if any do."""
    renames: tuple[tuple[str, str], ...] = ()
    """The changes made to the stored labels, so that `fingerprint` covers them.

    Each is (old, new), or ("", a digest) where `only` replaced the labels row by row.
    """

    @cached_property
    def fingerprint(self) -> str:
        """Covers the content, so it survives moving, touching or repacking the files."""
        return fingerprint([shard.digest for shard in self.shards], *self.renames)

    def between(self, start: int, stop: int) -> "Manifest":
        """Return those rows, to be read by a task. The result's fingerprint means nothing."""
        # A bare slice would be pickled with the whole table.
        rows = self.table.slice(start, stop - start).take(np.arange(stop - start))
        numbers, counts = np.unique(rows["shard"].to_numpy(), return_counts=True)
        shards = (
            replace(self.shards[n], count=int(c)) for n, c in zip(numbers, counts, strict=True)
        )
        return Manifest(*numbered(rows, shards))

    def renamed(self, renames: Mapping[str, str]) -> "Manifest":
        """Return the manifest with its labels mapped from old name to new."""
        if not renames:
            return self
        return replace(self, table=with_labels(self.table, renames), renames=(*renames.items(),))

    def only(self, kept: np.ndarray, labels: np.ndarray | None = None) -> "Manifest":
        """Keep the rows of the mask `kept` [N], and give them `labels` if those are passed.

        `labels` has an entry for each kept row. A manifest that has lost rows cannot give
        `sketches`.
        """
        if labels is not None:
            rest, changed = self.only(kept), ("", fingerprint([*labels]))
            table = with_column(rest.table, "label", pa.array(labels, pa.large_string()))
            return replace(rest, table=table, renames=(*rest.renames, changed))
        if kept.all():
            return self
        shards = []
        masks = np.split(kept, np.cumsum([shard.count for shard in self.shards])[:-1])
        for shard, mask in zip(self.shards, masks, strict=True):
            digest = fingerprint(shard.digest, np.flatnonzero(~mask).tolist())
            shards.append(shard if mask.all() else Shard(shard.path, digest, int(mask.sum())))
        return Manifest(*numbered(self.table.filter(kept), shards), renames=self.renames)

    def sketches(self) -> np.ndarray:
        """Read every image's sketch from `files`, as uint8 [N, SKETCH_BYTES]."""
        out, done = np.empty((len(self), SKETCH_BYTES), np.uint8), 0
        for file in self.files:
            for chunk in read_table(file, ["sketch"])["sketch"].chunks:
                values = np.frombuffer(chunk.buffers()[1] or b"", np.uint8)
                rows = values[chunk.offset * SKETCH_BYTES :][: len(chunk) * SKETCH_BYTES]
                out[done : done + len(chunk)] = rows.reshape(-1, SKETCH_BYTES)
                done += len(chunk)
        assert done == len(self)
        return out


def numbered(table: pa.Table, shards: Iterable[Shard]) -> tuple[pa.Table, tuple[Shard, ...]]:
    """Drop the empty shards, and renumber the table's `shard` column to match.

    The table's rows must be in the order of `shards`. Returns the first two fields of a `Manifest`.
    """
    filled = tuple(shard for shard in shards if shard.count)
    numbers = np.repeat(np.arange(len(filled), dtype=np.int32), [shard.count for shard in filled])
    return with_column(table, "shard", numbers), filled


def join(manifests: Sequence[Manifest]) -> Manifest:
    """Concatenate data sets. A sample that recurs gets a new id, so that ids stay unique."""
    table = with_distinct_ids(pa.concat_tables(manifest.table for manifest in manifests))
    return Manifest(
        *numbered(table, (shard for manifest in manifests for shard in manifest.shards)),
        tuple(file for manifest in manifests for file in manifest.files),
        tuple(pair for manifest in manifests for pair in manifest.renames),
    )


def is_pack(folder: Location) -> bool:
    """Whether the folder holds a finished pack, whose marker is written last."""
    return (folder / PACK_MARKER).is_file()


def open_pack(folder: Location) -> Manifest:
    """Read a pack's manifest, after checking that every shard is there at its full size."""
    described = read_json(folder / PACK_MARKER, PACK_VERSION)["shards"]

    def checked(item: dict) -> Shard:
        path = folder / item["name"]
        if not path.is_file() or stat(path).size != item["bytes"]:
            raise UsageError(f"{path} is missing or cut short. Copy {folder} again, or repack it.")
        return Shard(path, item["digest"], item["count"])

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        shards = tuple(pool.map(checked, described))
    file = folder / "manifest.parquet"
    return Manifest(completed(_read(file, SCHEMA), SCHEMA.names), shards, (file,))


def completed(table: pa.Table, columns: Sequence[str]) -> pa.Table:
    """Select stored columns, and fill in the two hashes that version 0.1.0 did not store.

    An id covers the image's bytes too, so it is a safe hash, which only matches less often.
    """
    for name in {"content", "original"} & {*columns} - {*table.column_names}:
        table = table.append_column(name, table["id"])
    return table.select(columns)


def read_skipped(folder: Location) -> list[Skipped]:
    """Return the inputs that were left out of the pack in `folder`."""
    return [Skipped(**row) for row in _read(folder / "skipped.parquet", SKIPPED_SCHEMA).to_pylist()]


def _read(path: Location, schema: pa.Schema) -> pa.Table:
    try:
        return read_table(path, schema.names)
    except (FileNotFoundError, pa.ArrowInvalid) as error:
        raise UsageError(
            f"{path} is missing or damaged. Copy the pack again, or repack it."
        ) from error
