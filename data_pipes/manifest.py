"""A packed data set: where each image lies, and what its label is."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from weakshot.core.errors import UsageError
from weakshot.data_pipes.files import fingerprint, read_json
from weakshot.data_pipes.samples import Samples, with_column, with_distinct_ids
from weakshot.data_pipes.sources import Skipped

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
SKIPPED_SCHEMA = pa.schema([("source", pa.string()), ("reason", pa.string())])


@dataclass(frozen=True)
class Shard:
    path: Path
    digest: str
    count: int


@dataclass(frozen=True)
class Manifest(Samples):
    """A row per image, in the order of the shards and of the images within them."""

    shards: tuple[Shard, ...]

    @cached_property
    def fingerprint(self) -> str:
        """Covers the content, so it survives moving, touching or repacking the files."""
        return fingerprint([shard.digest for shard in self.shards])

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


def join(manifests: Sequence[Manifest]) -> Manifest:
    """Concatenate data sets."""
    shards = tuple(shard for manifest in manifests for shard in manifest.shards)
    table = pa.concat_tables(manifest.table for manifest in manifests)
    numbers = np.repeat(np.arange(len(shards), dtype=np.int32), [shard.count for shard in shards])
    table = with_column(table, "shard", numbers)
    return Manifest(with_distinct_ids(table), shards)


def is_pack(folder: Path) -> bool:
    return (folder / PACK_MARKER).is_file()


def open_pack(folder: Path) -> Manifest:
    described = read_json(folder / PACK_MARKER, PACK_VERSION)["shards"]
    for item in described:
        path = folder / item["name"]
        if not path.is_file() or path.stat().st_size != item["bytes"]:
            raise UsageError(f"{path} is missing or cut short. Copy {folder} again, or repack it.")
    shards = tuple(
        Shard(folder / item["name"], item["digest"], item["count"]) for item in described
    )
    return Manifest(_read(folder / "manifest.parquet"), shards)


def read_skipped(folder: Path) -> list[Skipped]:
    return [Skipped(**row) for row in _read(folder / "skipped.parquet").to_pylist()]


def _read(path: Path) -> pa.Table:
    try:
        return pq.ParquetFile(path).read()
    except (OSError, pa.ArrowInvalid) as error:
        raise UsageError(
            f"{path} is missing or damaged. Copy the pack again, or repack it."
        ) from error
