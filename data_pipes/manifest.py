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
    ]
)
STORED_SCHEMA = SCHEMA.append(pa.field("sketch", pa.binary(SKETCH_BYTES)))
"""Sketches are most of a manifest's size, so they stay on disk until they are compared."""
SKIPPED_SCHEMA = pa.schema([("source", pa.string()), ("reason", pa.string())])


@dataclass(frozen=True)
class Shard:
    path: Location
    digest: str
    """Of the images that the manifest takes from it."""
    count: int


@dataclass(frozen=True)
class Manifest(Samples):
    """A row per image, in the order of the shards and of the images within them."""

    shards: tuple[Shard, ...]
    files: tuple[Location, ...] = ()
    """The Parquet files that hold all these rows with their sketches, if any do."""
    renames: tuple[tuple[str, str], ...] = ()
    """The labels that differ from the stored ones, or a digest of them."""

    @cached_property
    def fingerprint(self) -> str:
        """Covers the content, so it survives moving, touching or repacking the files."""
        return fingerprint([shard.digest for shard in self.shards], *self.renames)

    def by_shard(self) -> list["Manifest"]:
        """One manifest per shard, each holding only its own rows."""
        parts, start = [], 0
        for shard in self.shards:
            rows = self.table.take(np.arange(start, start + shard.count))
            parts.append(
                Manifest(with_column(rows, "shard", np.zeros(shard.count, np.int32)), (shard,))
            )
            start += shard.count
        return parts

    def renamed(self, renames: Mapping[str, str]) -> "Manifest":
        if not renames:
            return self
        return replace(self, table=with_labels(self.table, renames), renames=(*renames.items(),))

    def only(self, kept: np.ndarray, labels: np.ndarray | None = None) -> "Manifest":
        """The rows of a mask, under any new `labels`. A shard left whole keeps its features."""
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
        """[N, SKETCH_BYTES]."""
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
    """The shards that have images, and the table with their numbers."""
    filled = tuple(shard for shard in shards if shard.count)
    numbers = np.repeat(np.arange(len(filled), dtype=np.int32), [shard.count for shard in filled])
    return with_column(table, "shard", numbers), filled


def join(manifests: Sequence[Manifest]) -> Manifest:
    """Concatenate data sets."""
    table = with_distinct_ids(pa.concat_tables(manifest.table for manifest in manifests))
    return Manifest(
        *numbered(table, (shard for manifest in manifests for shard in manifest.shards)),
        tuple(file for manifest in manifests for file in manifest.files),
        tuple(pair for manifest in manifests for pair in manifest.renames),
    )


def is_pack(folder: Location) -> bool:
    return (folder / PACK_MARKER).is_file()


def open_pack(folder: Location) -> Manifest:
    described = read_json(folder / PACK_MARKER, PACK_VERSION)["shards"]

    def checked(item: dict) -> Shard:
        path = folder / item["name"]
        if not path.is_file() or stat(path).size != item["bytes"]:
            raise UsageError(f"{path} is missing or cut short. Copy {folder} again, or repack it.")
        return Shard(path, item["digest"], item["count"])

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        shards = tuple(pool.map(checked, described))
    file = folder / "manifest.parquet"
    return Manifest(_read(file, SCHEMA), shards, (file,))


def read_skipped(folder: Location) -> list[Skipped]:
    return [Skipped(**row) for row in _read(folder / "skipped.parquet", SKIPPED_SCHEMA).to_pylist()]


def _read(path: Location, schema: pa.Schema) -> pa.Table:
    try:
        return read_table(path, schema.names)
    except (FileNotFoundError, pa.ArrowInvalid) as error:
        raise UsageError(
            f"{path} is missing or damaged. Copy the pack again, or repack it."
        ) from error
