"""Packing images into WebDataset shards and a Parquet manifest. Each shard is a task."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from weakshot.core.progress import Event, Listener
from weakshot.data_pipes.images.errors import UNREADABLE, BadImage
from weakshot.data_pipes.images.normalise import Jpeg, normalise
from weakshot.data_pipes.manifest import (
    PACK_MARKER,
    PACK_VERSION,
    SKIPPED_SCHEMA,
    STORED_SCHEMA,
    Manifest,
    read_skipped,
)
from weakshot.data_pipes.packing.earlier import EarlierPack
from weakshot.data_pipes.packing.shard_writer import TAR_END, ShardRows, read_part, write_part
from weakshot.data_pipes.samples import Skipped, sample_id, with_column
from weakshot.data_pipes.sources.listing import Entry, Listing, printable
from weakshot.data_pipes.storage.files import (
    SCRATCH,
    fingerprint,
    replacing,
    write_json,
    write_table,
)
from weakshot.data_pipes.storage.locations import Location, read_range, remove_tree
from weakshot.data_pipes.storage.remote import CONNECTIONS, Remote
from weakshot.data_pipes.threads import DecodeThreads, prefetch_map

SHARD_IMAGES = 1024
"""The most images in a shard, which is the unit of work that is spread and resumed."""
PARTS = ".parts"
"""The subfolder with a Parquet file for each finished shard, until the pack is published."""
_RUN_IMAGES = 8
Item = TypeVar("Item")

Loaded = tuple[str, str, Jpeg | str]
"""A source, a label, and the image or the reason why there is none."""
Loading = Generator[Loaded, None, None]


class ImageFormat(NamedTuple):
    """How images are stored."""

    short_side: int
    quality: int

    def of(self, data: bytes, slack: int = 1) -> Jpeg:
        """Check a file's bytes and convert them to this format, as `normalise` does."""
        return normalise(data, short_side=self.short_side, quality=self.quality, slack=slack)


def pack_identity(source: str, form: ImageFormat) -> str:
    """Fingerprint a pack, given the fingerprint of its `source` and its format."""
    return fingerprint(PACK_VERSION, source, form)


def plan_pack(
    listing: Listing, folder: Location, form: ImageFormat, earlier: Location | None = None
) -> "PackPlan":
    """Plan a pack of a listing's files in `folder`. Nothing is read or written yet.

    Files that the `earlier` pack of the same format holds are copied from it, and not decoded.
    The result is the same either way.
    """
    # Sorting by a hash shuffles the classes across shards, the same way every time.
    keys = np.fromiter((sample_id(printable(e.source)) for e in listing.entries), np.int64)
    entries = [listing.entries[row] for row in np.argsort(keys, kind="stable")]
    load = partial(
        load_listing, listing.root, form, earlier=EarlierPack(earlier) if earlier else None
    )
    writer = PackWriter(
        folder, pack_identity(listing.fingerprint, form), form, listing.classes, load
    )
    return PackPlan(writer, [entries[a:b] for a, b in _cuts(len(entries))], listing.skipped)


def plan_repack(
    images: Manifest, skipped: Sequence[Skipped], folder: Location, identity: str, form: ImageFormat
) -> "PackPlan":
    """Plan a shuffled copy of images that are already checked, so that none is decoded again.

    `identity` is the new pack's fingerprint, and `skipped` is carried over into it.
    """
    sketches = pa.py_buffer(images.sketches())
    column = pa.Array.from_buffers(STORED_SCHEMA.types[-1], len(images), [None, sketches])
    table = images.table.combine_chunks().append_column("sketch", column)
    order = np.argsort(images.column("id"), kind="stable")
    load = partial(_copies, [shard.path for shard in images.shards])
    writer = PackWriter(folder, identity, form, images.classes, load)
    return PackPlan(writer, [table.take(order[a:b]) for a, b in _cuts(len(images))], skipped)


def load_listing(
    root: Location,
    form: ImageFormat,
    entries: Sequence[Entry],
    threads: DecodeThreads,
    earlier: EarlierPack | None = None,
) -> Loading:
    """Read and normalise `entries` in threads, and yield a `Loaded` for each in order.

    A bad file yields its reason and does not raise. Close the generator to stop early.
    """

    def load(entry: Entry) -> Loaded:
        try:
            original = sample_id(data := entry.read(root))
            image = (earlier and earlier.find(original, data)) or form.of(data)
            return printable(entry.source), entry.label, image._replace(original=original)
        except BadImage as error:
            return printable(entry.source), entry.label, str(error)

    # Local files go to the threads a few at a time, which cuts contention for the GIL. Remote
    # ones go singly, so that many requests are in flight.
    waits = any(isinstance(entry.file or root, Remote) for entry in entries)
    size = 1 if waits else _RUN_IMAGES
    runs = (entries[start : start + size] for start in range(0, len(entries), size))
    with closing(
        threads.map(lambda run: [*map(load, run)], runs, at_least=CONNECTIONS * waits)
    ) as loaded:
        for run in loaded:
            yield from run


def readable_again(listing: Listing, folder: Location) -> list[str]:
    """The files that a finished pack skipped for a fault of the storage which has since passed."""
    failed = {row.source for row in read_skipped(folder) if row.reason.startswith(UNREADABLE)}
    entries = [e for e in listing.entries if printable(e.source) in failed] if failed else []
    # The images are thrown away, so the cheapest format will do.
    loaded = load_listing(listing.root, ImageFormat(1, 1), entries, DecodeThreads())
    return [source for source, _, image in loaded if isinstance(image, Jpeg)]


def _cuts(count: int) -> Iterator[tuple[int, int]]:
    """Equal shards keep workers that take a shard each equally busy."""
    shards = -(-count // SHARD_IMAGES)
    return pairwise(count * number // max(1, shards) for number in range(shards + 1))


def _copies(paths: list[Location], rows: pa.Table, threads: DecodeThreads) -> Loading:
    def copy(row: dict[str, Any]) -> Loaded:
        data = read_range(paths[row["shard"]], row["offset"], row["length"])
        return row["source"], row["label"], Jpeg(data, row["width"], row["height"], row["sketch"])

    waits = any(isinstance(path, Remote) for path in paths)
    return threads.map(copy, rows.to_pylist(), at_least=CONNECTIONS * waits)


@dataclass(frozen=True)
class PackWriter(Generic[Item]):
    """Writes one pack: `start` on the driver, `write_shard` on any worker, then `publish`."""

    folder: Location
    identity: str
    """The pack's fingerprint. An attempt resumes only from parts that carry it."""
    form: ImageFormat
    classes: list[str]
    load: Callable[[Item, DecodeThreads], Loading]
    """Yields a shard's images, given that shard's item of the plan."""

    def start(self, shards: Sequence[Item]) -> list[tuple[int, Item]]:
        """Clear stale files, and return the (number, item) of each shard that is left to write.

        Shards that an earlier attempt with the same `identity` finished are kept.
        """
        parts = self.folder / PARTS
        finished = {part.name for part in parts.glob(f"{self.identity}-*")}
        stale = [*self.folder.glob(SCRATCH), *parts.glob(SCRATCH)]
        if not finished:  # Whatever is here is another attempt's.
            stale += [
                self.folder / PACK_MARKER,
                *parts.glob("*-*"),
                *self.folder.glob("shard-*.tar"),
            ]
        for file in stale:
            file.unlink(missing_ok=True)
        write_json(parts / "started.json", PACK_VERSION, {})
        return [item for item in enumerate(shards) if self._part(item[0]).name not in finished]

    def _part(self, number: int) -> Location:
        return self.folder / PARTS / f"{self.identity}-{number}.parquet"

    def write_shard(self, item: tuple[int, Item], threads: DecodeThreads, report: Listener) -> None:
        """Write the tar for one (number, item), and then the part that marks it as finished."""
        number, rows, skipped = item[0], ShardRows(), []
        indexes = {name: index for index, name in enumerate(self.classes)}
        name = f"shard-{number:06d}.tar"
        with (
            replacing(self.folder / name) as scratch,
            scratch.open("wb", 1 << 20) as tar,
            closing(self.load(item[1], threads)) as loaded,
        ):
            for source, label, image in loaded:
                if isinstance(image, str):
                    skipped.append(Skipped(source, image))
                else:
                    rows.write(tar, source, label, image, indexes[label])
                report(Event(1))
            tar.write(TAR_END)
            facts = {"name": name, "bytes": tar.tell()}
        write_part(self._part(number), [rows], skipped, facts)

    def publish(self, count: int, skipped: list[Skipped]) -> None:
        """Merge the parts of `count` shards into the manifest, and write the pack's marker last.

        `skipped` holds the inputs that listing left out. Those that failed to load are appended to
        it.
        """
        shards: list[dict[str, Any]] = []
        with (
            replacing(self.folder / "manifest.parquet") as scratch,
            pq.ParquetWriter(scratch, STORED_SCHEMA, use_dictionary=["label"]) as manifest,
        ):
            for part in prefetch_map(read_part, map(self._part, range(count)), threads=8, depth=16):
                skipped += part.skipped
                ((digest, rows),) = part.tars
                if rows:
                    numbers = np.full(rows, len(shards), np.int32)
                    manifest.write_table(with_column(part.table, "shard", numbers))
                    shards.append(part.facts | {"count": rows, "digest": digest})
        reasons = pa.Table.from_pylist([row._asdict() for row in sorted(skipped)], SKIPPED_SCHEMA)
        write_table(self.folder / "skipped.parquet", reasons)
        about = {"identity": self.identity, **self.form._asdict(), "classes": self.classes}
        write_json(self.folder / PACK_MARKER, PACK_VERSION, about | {"shards": shards})
        remove_tree(self.folder / PARTS)


class PackPlan(NamedTuple):
    """A pack that is yet to be written. `distributed.tasks.packing.write_pack` runs the plan."""

    writer: PackWriter[Any]
    shards: Sequence[Any]
    """What goes into each shard: the item that `writer.load` takes."""
    skipped: Sequence[Skipped]
