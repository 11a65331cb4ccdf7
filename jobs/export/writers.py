"""Writing the cleaned set as a folder per class, as a table, or as weighted shards."""

import json
import posixpath
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from weakshot.data_pipes.files import replacing, write_table, write_text
from weakshot.data_pipes.pack import SHARD_IMAGES
from weakshot.data_pipes.shard_writer import TAR_END, tar_member
from weakshot.data_pipes.sources.listing import Listing, printable
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.remote import Remote
from weakshot.jobs.export.cleaned import COLUMNS, Cleaned
from weakshot.jobs.new_folder import fresh_path, write_file
from weakshot.jobs.tables import write_csv


def write_folders(cleaned: Cleaned, out: Location, advance: Callable[[], None]) -> None:
    """labels.csv beside the folders holds the weights, and the names that no folder can have."""
    taken = {"labels.csv"}
    folders = {name: fresh_path("", name, "", taken) for name in _classes(cleaned)}

    def rows() -> Iterator[list[object]]:
        for row, data, extension in cleaned.images(originals=True):
            stem = posixpath.splitext(posixpath.basename(row["source"]))[0]
            path = fresh_path(f"{folders[row['label']]}/", stem, extension, taken)
            write_file(out / path, data)
            advance()
            yield [path, *row.values()]

    write_csv(out / "labels.csv", ("path", *COLUMNS), rows())


def write_list(cleaned: Cleaned, out: Location) -> None:
    """`path` is empty for an image that is no file of its own, as in a zip or a shard."""
    paths = {}
    for source in cleaned.sources:
        if isinstance(listing := source.content, Listing):
            for row, entry in cleaned.entries(source):
                if isinstance(file := entry.file or listing.root / entry.source, Path | Remote):
                    paths[source.name, row["source"]] = printable(str(file))
    keys = zip(*(cleaned.table[name].to_pylist() for name in ("input", "source")), strict=True)
    table = cleaned.table.add_column(0, "path", pa.array(map(paths.get, keys), pa.large_string()))
    if out.suffix.lower() == ".parquet":
        write_table(out, table)
    else:
        rows = (row.values() for batch in table.to_batches(4096) for row in batch.to_pylist())
        write_csv(out, table.column_names, map(list, rows))


def write_shards(cleaned: Cleaned, out: Location, advance: Callable[[], None]) -> None:
    """WebDataset samples of `jpg`, `cls` and `json`. classes.txt names each `cls`."""
    numbers = {name: number for number, name in enumerate(_classes(cleaned))}
    images = enumerate(cleaned.images(originals=False))
    for shard in range(-(-len(cleaned) // SHARD_IMAGES)):
        with replacing(out / f"shard-{shard:06d}.tar") as scratch, scratch.open("wb") as tar:
            for key, (row, data, _) in islice(images, SHARD_IMAGES):
                members = {"jpg": data, "cls": b"%d" % numbers[row["label"]]}
                members["json"] = json.dumps(row).encode()
                tar.writelines(tar_member(f"{key:09d}.{k}", v) for k, v in members.items())
                advance()
            tar.write(TAR_END)
    next(images, None)  # Reaching the end checks that no image was missing.
    write_text(out / "classes.txt", "".join(f"{name}\n" for name in numbers))


def _classes(cleaned: Cleaned) -> list[str]:
    return sorted(pc.unique(cleaned.table["label"]).to_pylist())
