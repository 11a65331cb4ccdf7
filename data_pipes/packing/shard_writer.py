"""Writing one shard: its tar, then a part that holds its rows and marks it as finished."""

import hashlib
import json
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from weakshot.data_pipes.images.normalise import Jpeg
from weakshot.data_pipes.manifest import PACK_VERSION, STORED_SCHEMA, completed
from weakshot.data_pipes.samples import Skipped, sample_id
from weakshot.data_pipes.storage.files import check_version, read_table, write_table
from weakshot.data_pipes.storage.locations import Location

TAR_END = bytes(2 * tarfile.BLOCKSIZE)
# The fields that all our tar headers share, and their part of the checksum. In a ustar header the
# name ends at byte 100, the size lies at 124, the time at 136 and the checksum at 148 to 156.
_BLANK = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
_MODE, _REST = _BLANK[100:124], _BLANK[156:]
_BLANK_SUM = sum(_MODE) + sum(_BLANK[136:148]) + sum(b" " * 8) + sum(_REST)


@dataclass
class ShardRows:
    """The manifest's rows for the images of one tar."""

    values: list[tuple[Any, ...]] = field(default_factory=list)

    def record(self, source: str, label: str, image: Jpeg, offset: int) -> int:
        """Note an image that lies at `offset`, and return its id."""
        key, position = sample_id(label, source, image.data), (0, offset, len(image.data))
        hashes = (sample_id(image.data), image.original, image.sketch)
        self.values.append((key, source, label, *position, image.width, image.height, *hashes))
        return key

    def write(self, tar: BinaryIO, source: str, label: str, image: Jpeg, cls: int | None) -> None:
        """Append a WebDataset sample to `tar`, and record it. `cls` is its class number, if any."""
        key = self.record(source, label, image, tar.tell() + tarfile.BLOCKSIZE)
        members = {"jpg": image.data} | ({} if cls is None else {"cls": b"%d" % cls})
        members["json"] = json.dumps({"source": source, "label": label}).encode()
        tar.write(b"".join(tar_member(f"{key}.{kind}", data) for kind, data in members.items()))

    def digest(self) -> str:
        """Hash the rows' ids in order. They cover each image's label, source and bytes."""
        return hashlib.sha256(b"".join(row[0].to_bytes(8) for row in self.values)).hexdigest()[:20]


class Part(NamedTuple):
    """The stored result of one packing or indexing task."""

    table: pa.Table
    tars: list[tuple[str, int]]
    """The digest and the count of each tar's rows, in the table's order."""
    skipped: list[Skipped]
    facts: dict[str, Any]


def write_part(
    path: Location, tars: Sequence[ShardRows], skipped: Sequence[Skipped], facts: Mapping[str, Any]
) -> None:
    """Write the rows of `tars` as one Parquet file, with the rest as JSON in its metadata."""
    about = {"tars": [(rows.digest(), len(rows.values)) for rows in tars], "skipped": skipped}
    metadata = {"format_version": str(PACK_VERSION), "about": json.dumps(about | {"facts": facts})}
    columns = [
        [row[at] for rows in tars for row in rows.values] for at in range(len(STORED_SCHEMA))
    ]
    write_table(path, pa.table(columns, STORED_SCHEMA.with_metadata(metadata)))


def read_part(path: Location, columns: Sequence[str] | None = None) -> Part:
    """Read what `write_part` wrote, with all columns or only some."""
    table = read_table(path, columns)
    check_version(path, int(table.schema.metadata[b"format_version"]), PACK_VERSION)
    about = json.loads(table.schema.metadata[b"about"])
    skipped = [Skipped(*row) for row in about["skipped"]]
    table = completed(table.replace_schema_metadata(), columns or STORED_SCHEMA.names)
    return Part(table, about["tars"], skipped, about["facts"])


def tar_member(name: str, data: bytes) -> bytes:
    """Return a tar member's header, data and padding, for a name of at most 100 bytes.

    The header is what `TarInfo.tobuf` would make, without that method's cost under the GIL.
    """
    title, size = name.encode(), b"%011o\0" % len(data)
    check = b"%06o\0 " % (_BLANK_SUM + sum(title) + sum(size))
    header = title.ljust(100, b"\0") + _MODE + size + _BLANK[136:148] + check + _REST
    return header + data + bytes(-len(data) % tarfile.BLOCKSIZE)
