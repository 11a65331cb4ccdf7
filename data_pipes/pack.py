"""Packing a listing into WebDataset shards and a Parquet manifest, a shard at a time."""

import hashlib
import json
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from weakshot.data_pipes.ahead import available_cores, map_ahead
from weakshot.data_pipes.files import fingerprint, replacing, write_json
from weakshot.data_pipes.images import BadImage, Jpeg, read_image
from weakshot.data_pipes.manifest import (
    PACK_MARKER,
    PACK_VERSION,
    SCHEMA,
    SKIPPED_SCHEMA,
    read_skipped,
)
from weakshot.data_pipes.samples import sample_id
from weakshot.data_pipes.sources import UNREADABLE, Entry, Listing, Skipped, printable

SHARD_IMAGES = 1024
PARTS = ".parts"


def pack(
    listing: Listing,
    folder: Path,
    *,
    short_side: int,
    quality: int,
    advance: Callable[[int], None] = lambda images: None,
) -> None:
    """Write the pack, keeping any shard that an interrupted call with the same input finished."""
    # Sorting by a hash shuffles the classes across shards, the same way every time.
    entries = sorted(listing.entries, key=lambda entry: sample_id(printable(entry.source)))
    identity = pack_identity(listing, short_side, quality)
    (folder / PARTS).mkdir(parents=True, exist_ok=True)
    if not any((folder / PARTS).glob(f"{identity}-*")):  # Whatever is here is another attempt's.
        for stale in (
            folder / PACK_MARKER,
            *(folder / PARTS).iterdir(),
            *folder.glob("shard-*.tar"),
        ):
            stale.unlink(missing_ok=True)
    read = partial(_try_read, listing.root, short_side, quality)
    shards: list[dict[str, Any]] = []
    tables, skipped = [], list(listing.skipped)
    count = -(-len(entries) // SHARD_IMAGES)
    for number in range(count):
        # Equal shards keep workers that take a shard each equally busy.
        chosen = entries[len(entries) * number // count : len(entries) * (number + 1) // count]
        tar = folder / f"shard-{len(shards):06d}.tar"
        part = folder / PARTS / f"{identity}-{number}.parquet"
        if part.exists():
            advance(len(chosen))
        else:
            threads = available_cores()
            with closing(map_ahead(read, chosen, threads=threads, depth=4 * threads)) as images:
                results = _counted(zip(chosen, images, strict=True), advance)
                _write_shard(results, listing.classes, tar, len(shards), part)
        table = pq.ParquetFile(part).read()
        notes = json.loads(table.schema.metadata[b"notes"])
        skipped += [Skipped(*row) for row in notes["skipped"]]
        if len(table):
            tables.append(table.replace_schema_metadata())
            shards.append(
                {"name": tar.name, "count": len(table), "bytes": tar.stat().st_size}
                | {"digest": notes["digest"]}
            )
    _write_table(pa.concat_tables([SCHEMA.empty_table(), *tables]), folder / "manifest.parquet")
    rows = [row._asdict() for row in sorted(skipped)]
    _write_table(pa.Table.from_pylist(rows, SKIPPED_SCHEMA), folder / "skipped.parquet")
    description = {"identity": identity, "short_side": short_side, "quality": quality}
    write_json(
        folder / PACK_MARKER,
        PACK_VERSION,
        description | {"classes": listing.classes, "shards": shards},
    )
    for part in (folder / PARTS).iterdir():
        part.unlink()
    (folder / PARTS).rmdir()


def pack_identity(listing: Listing, short_side: int, quality: int) -> str:
    return fingerprint(PACK_VERSION, listing.fingerprint, short_side, quality)


def readable_again(listing: Listing, folder: Path) -> list[str]:
    """The files that a finished pack skipped for a fault of the storage which has since passed."""
    failed = {row.source for row in read_skipped(folder) if row.reason.startswith(UNREADABLE)}
    entries = (
        [entry for entry in listing.entries if printable(entry.source) in failed] if failed else []
    )
    return [e.source for e in entries if isinstance(_try_read(listing.root, 1, 1, e), Jpeg)]


def _try_read(root: Path, short_side: int, quality: int, entry: Entry) -> Jpeg | str:
    try:
        return read_image(root / entry.source, short_side=short_side, quality=quality)
    except BadImage as error:
        return str(error)


def _counted(items: Iterator[Any], advance: Callable[[int], None]) -> Iterator[Any]:
    for item in items:
        yield item
        advance(1)


def _write_shard(
    results: Iterator[tuple[Entry, Jpeg | str]],
    classes: Sequence[str],
    tar: Path,
    number: int,
    part: Path,
) -> None:
    """Write one tar, then the rows that describe it, whose file marks the shard as finished."""
    indexes = {name: index for index, name in enumerate(classes)}
    rows, skipped, digest = [], [], hashlib.sha256()
    with replacing(tar) as scratch, scratch.open("wb") as file:
        for entry, image in results:
            source = printable(entry.source)
            if isinstance(image, str):
                skipped.append(Skipped(source, image))
                continue
            key = sample_id(entry.label, source, image.data)
            digest.update(key.to_bytes(8))
            place = (number, file.tell() + tarfile.BLOCKSIZE, len(image.data))
            values = (key, source, entry.label, *place, image.width, image.height)
            rows.append(dict(zip(SCHEMA.names, values, strict=True)))
            about = json.dumps({"source": source, "label": entry.label})
            file.write(_member(f"{key}.jpg", image.data))
            file.write(_member(f"{key}.cls", str(indexes[entry.label]).encode()))
            file.write(_member(f"{key}.json", about.encode()))
        file.write(bytes(2 * tarfile.BLOCKSIZE))
    if not rows:
        tar.unlink()
    notes = json.dumps({"digest": digest.hexdigest()[:20], "skipped": skipped})
    _write_table(pa.Table.from_pylist(rows, SCHEMA.with_metadata({"notes": notes})), part)


def _member(name: str, data: bytes) -> bytes:
    header = tarfile.TarInfo(name)
    header.size = len(data)
    return header.tobuf(tarfile.USTAR_FORMAT) + data + bytes(-len(data) % tarfile.BLOCKSIZE)


def _write_table(table: pa.Table, path: Path) -> None:
    with replacing(path) as scratch:
        pq.write_table(table, scratch)
