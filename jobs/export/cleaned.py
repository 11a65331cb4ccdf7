"""The cleaned set: the web images that a run trusts, under the labels that it trained on."""

import io
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image, UnidentifiedImageError

from weakshot.core.errors import UsageError
from weakshot.data_pipes.ahead import map_ahead
from weakshot.data_pipes.bad_images import BadImage
from weakshot.data_pipes.files import read_table
from weakshot.data_pipes.images import FORMATS, Jpeg
from weakshot.data_pipes.loading import load_source
from weakshot.data_pipes.pack import Form
from weakshot.data_pipes.samples import sample_id
from weakshot.data_pipes.sources.listing import Entry, Listing, printable
from weakshot.data_pipes.sources.npz import Archive
from weakshot.data_pipes.sources.spec import Spec
from weakshot.data_pipes.storage.cache import local_copy
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.remote import CONNECTIONS
from weakshot.jobs.class_names import folded
from weakshot.jobs.config import Config, load_config
from weakshot.jobs.inputs import Source, find_sources

COLUMNS = ("label", "weight", "given_label", "source", "input")
_FULL_SIZE = Form(0, 95)
_EXTENSIONS = {"JPEG": ".jpg", "MPO": ".jpg", "JPEG2000": ".jp2"}

Row = dict[str, Any]


@dataclass(frozen=True)
class Cleaned:
    table: pa.Table
    """The COLUMNS."""
    total: int
    config: Config

    def __len__(self) -> int:
        return self.table.num_rows

    @property
    def specs(self) -> list[Spec]:
        return self.config.sources()["web"]

    @cached_property
    def sources(self) -> list[Source]:
        """As they are now. The store may be gone, and holds only shrunken copies."""
        return find_sources(Config(web=self.config.web))

    def summary(self) -> str:
        moved = pc.sum(pc.not_equal(self.table["label"], self.table["given_label"])).as_py()
        return f"{len(self):,} of {self.total:,} web images, {moved:,} of them relabelled"

    def entries(self, source: Source) -> list[tuple[Row, Entry]]:
        """The kept files of a listing, shuffled."""
        assert isinstance(source.content, Listing)
        wanted = _Wanted(self.table, source.name)
        taken = ((wanted.take(printable(e.source), e.label), e) for e in source.content.entries)
        found = [(row, entry) for row, entry in taken if row]
        wanted.check()
        return sorted(found, key=lambda pair: sample_id(pair[0]["source"]))

    def images(self, *, originals: bool) -> Iterator[tuple[Row, bytes, str]]:
        """Each with its file's extension.

        They are JPEGs as the run packed them, unless the `originals` are wanted.
        """
        for source in self.sources:
            if isinstance(source.content, Archive):
                raise UsageError(f"{source.name} holds features, not images. Export a .csv table.")
            if isinstance(source.content, Listing) and originals:
                yield from _files(source.content.root, self.entries(source))
            else:
                yield from self._jpegs(source, originals)

    def _jpegs(self, source: Source, originals: bool) -> Iterator[tuple[Row, bytes, str]]:
        content, pack = source.content, self.config.pack
        assert not isinstance(content, Archive)
        if isinstance(content, Listing):
            content = replace(content, entries=[entry for _, entry in self.entries(source)])
        form = _FULL_SIZE if originals else Form(pack.short_side or 0, pack.quality)
        wanted = _Wanted(self.table, source.name)
        for name, label, image in load_source(content, form)[2]:
            if isinstance(image, Jpeg) and (row := wanted.take(name, label)):
                yield row, image.data, ".jpg"
        wanted.check()


def open_cleaned(run: Location, min_score: float) -> Cleaned:
    """A relabelled image's weight is the probability of its new label, and stands for its score."""
    if not (run / "scores.parquet").is_file() or not (run / "config.yaml").is_file():
        raise UsageError(f"{run} is not a finished run. Give the --out folder of one.")
    scores = read_table(run / "scores.parquet")
    given = labels = scores["label"]
    if "suggested_label" in scores.column_names:
        labels = pc.coalesce(scores["suggested_label"], given)
    trust = pc.if_else(pc.equal(labels, given), scores["score"], scores["weight"])
    kept = pc.and_(pc.greater(scores["weight"], 0), pc.greater_equal(trust, min_score))
    columns = [labels, scores["weight"], given, scores["source"], scores["input"]]
    table = pa.table(columns, COLUMNS).filter(kept)
    if not table.num_rows:
        raise UsageError(f"No image of {run} has weight and scores {min_score}. Lower --min-score.")
    return Cleaned(table, scores.num_rows, load_config(local_copy(run / "config.yaml")))


class _Wanted:
    """The kept rows of one source, each handed out once."""

    def __init__(self, table: pa.Table, name: str) -> None:
        self._name, self._table = name, table.filter(pc.equal(table["input"], name))
        self._left: dict[tuple[str, str], list[int]] = defaultdict(list)
        keys = (self._table[column].to_pylist() for column in ("source", "given_label"))
        for row, (source, label) in enumerate(zip(*keys, strict=True)):
            self._left[source, folded(label)].append(row)

    def take(self, source: str, label: str) -> Row | None:
        rows = self._left.get((source, folded(label)))
        return self._table.slice(rows.pop(), 1).to_pylist()[0] if rows else None

    def check(self) -> None:
        if gone := [source for (source, _), rows in self._left.items() if rows]:
            raise _changed(f"{self._name} has lost {len(gone):,} images, such as {gone[0]}")


def _files(root: Location, entries: list[tuple[Row, Entry]]) -> Iterator[tuple[Row, bytes, str]]:
    def read(pair: tuple[Row, Entry]) -> tuple[Row, bytes, str]:
        row, entry = pair
        try:
            return row, (data := entry.read(root)), _extension(row["source"], data)
        except BadImage as error:
            raise _changed(f"{row['source']} {error}") from error
        except UnidentifiedImageError as error:
            raise _changed(f"{row['source']} is no longer an image") from error

    return map_ahead(read, entries, threads=CONNECTIONS, depth=2 * CONNECTIONS)


def _extension(name: str, data: bytes) -> str:
    """Other tools go by it, and a downloaded file may be called `a.jpg?w=640` or `image.php`."""
    own = posixpath.splitext(name)[1]
    if Image.registered_extensions().get(own.lower()) in FORMATS:
        return own
    with Image.open(io.BytesIO(data), formats=FORMATS) as image:
        return _EXTENSIONS.get(str(image.format), f".{image.format}".lower())


def _changed(problem: str) -> UsageError:
    return UsageError(f"{problem}. Restore the source, or repeat the run and then export it.")
