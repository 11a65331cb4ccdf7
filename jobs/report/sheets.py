"""Choosing the report's pictures, and making each as sharp as the page's size allows."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from weakshot.core.progress import Event, Listener
from weakshot.data_pipes.loader.reader import ShardReader
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.files import read_table, write_table
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.threads import available_cores, prefetch_map
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.report.charts import Histogram, histogram
from weakshot.jobs.stages.copies import DUPLICATE_COLUMNS, Copies

MAX_PER_ROW = 16
MAX_PICTURES = 9000
MAX_GROUPS, MAX_MEMBERS = 50, 5
ROWS = ("best", "doubtful", "worst")
PREFIX = "data:image/webp;base64,"
_STEPS = ((160, 70), (128, 60), (96, 50), (72, 40), (48, 40), (32, 30), (16, 20))
"""The long sides and WebP qualities to try, in order, until a thumbnail is small enough."""
_MIN_BYTES_PER_PIXEL = 0.13  # A step that leaves less than this is not worth trying.
_MAX_BYTES, _ROUNDING, _BATCH = 12_000, 50, 64


@dataclass
class Picture:
    """A web image on the page. `add_thumbnails` fills in its `uri`."""

    id: int
    source: str
    input: str
    score: float = 0
    issue: str | None = None
    suggested_label: str | None = None
    uri: str = ""


class Sheet(NamedTuple):
    """One class on the page: its histogram of scores, and its pictures under each of ROWS."""

    number: int
    histogram: Histogram
    rows: dict[str, list[Picture]]


class Group(NamedTuple):
    """A group of duplicates on the page: one picture, its size and its first members."""

    picture: Picture
    size: int
    members: list[dict[str, Any]]


def class_sheets(splits: Splits, scores: Samples, figures: Mapping[str, Any]) -> dict[str, Sheet]:
    """Choose each class's best, most doubtful and worst images, leaving out reviewed ones.

    If there are too many classes, those with the lowest `mean_score` in `figures` are shown.
    """
    values, labels = scores.column("score"), scores.labels(scores.classes)
    unseen = ~scores.among(np.array(list(splits.verified), np.int64))
    ranked = sorted(scores.classes, key=lambda name: figures[name]["mean_score"])
    shown = set(ranked[: MAX_PICTURES // len(ROWS)])
    maximum = min(MAX_PER_ROW, MAX_PICTURES // (len(ROWS) * len(shown)))
    fields = [name for name in Picture.__annotations__ if name in scores.table.column_names]
    table, sheets = scores.table.select(fields).combine_chunks(), dict[str, Sheet]()
    by_class = np.split(np.lexsort((-values, labels)), np.cumsum(np.bincount(labels))[:-1])
    for name, rows in zip(scores.classes, by_class, strict=True):
        if name in shown:
            chosen = zip(ROWS, _choose(rows[unseen[rows]], values, maximum), strict=True)
            pictures = {
                title: [Picture(**row) for row in table.take(chosen_rows).to_pylist()]
                for title, chosen_rows in chosen
            }
            sheets[name] = Sheet(len(sheets), histogram(values[rows], 20), pictures)
    return sheets


def _choose(rows: np.ndarray, values: np.ndarray, maximum: int) -> tuple[np.ndarray, ...]:
    """From rows by falling score: the first, those of the rest nearest to 0.5, and the last."""
    best, worst = (min(maximum, (len(rows) + spare) // len(ROWS)) for spare in (2, 1))
    rest = rows[best : len(rows) - worst]
    nearest = np.argsort(np.abs(values[rest] - 0.5), kind="stable")[:maximum]
    return rows[:best], rest[np.sort(nearest)], rows[::-1][:worst]


def duplicate_sheets(splits: Splits, copies: Copies) -> list[Group]:
    """Return the largest groups of duplicates that hold a web image."""
    web = copies.sets["web"]
    group_numbers = web.table["duplicate_group"].fill_null(0).to_numpy()
    numbers, firsts, sizes = np.unique(group_numbers, return_index=True, return_counts=True)
    largest = [at for at in np.argsort(-sizes, kind="stable") if numbers[at]][:MAX_GROUPS]
    members: dict[int, list[dict[str, Any]]] = {int(numbers[at]): [] for at in largest}
    for row in copies.rows(splits.origins, list(members)):
        member = dict(zip(DUPLICATE_COLUMNS, row, strict=True))
        members[member["duplicate_group"]].append(member)
    return [
        Group(
            Picture(int(copies.stand_ins[firsts[at]]), found[0]["source"], found[0]["input"]),
            len(found),
            found[:MAX_MEMBERS],
        )
        for at, found in zip(largest, members.values(), strict=True)
    ]


def add_thumbnails(context: RunContext, splits: Splits, pictures: list[Picture], room: int) -> None:
    """Fill in each picture's `uri`, with no more than `room` bytes in all."""
    web = splits["web"]
    assert isinstance(web, Manifest)
    ids = sorted({picture.id for picture in pictures})
    each = (room // max(1, len(pictures)) - len(PREFIX) - 4) * 3 // 4
    maximum = min(_MAX_BYTES, each // _ROUNDING * _ROUNDING)

    def build(folder: Location, listener: Listener) -> None:
        reader = ShardReader(web, blocks=False)
        rows = web.rows_at(ids)
        batches, made = np.split(rows, range(_BATCH, len(rows), _BATCH)), []
        shrink, threads = partial(_thumbnails, reader, maximum), available_cores()
        for batch in prefetch_map(shrink, batches, threads=threads, depth=2 * threads):
            made += batch
            listener(Event(len(batch)))
        write_table(folder / "thumbnails.parquet", pa.table({"webp": pa.array(made, pa.binary())}))

    stage = context.stage(
        "draw thumbnails", "thumbnails", 1, (web.fingerprint, ids, maximum), build, len(ids)
    )
    stored = read_table(stage.path / "thumbnails.parquet")["webp"].to_pylist()
    by_id = dict(zip(ids, stored, strict=True))
    for picture in pictures:
        picture.uri = PREFIX + base64.b64encode(by_id[picture.id]).decode()


def _thumbnails(reader: ShardReader, maximum: int, rows: np.ndarray) -> list[bytes]:
    return [_thumbnail(data.tobytes(), maximum) for data in reader.read(rows)]


def _thumbnail(data: bytes, maximum: int) -> bytes:
    steps = [step for step in _STEPS if step[0] ** 2 * _MIN_BYTES_PER_PIXEL <= maximum]
    with Image.open(io.BytesIO(data)) as image:
        for side, quality in steps or _STEPS[-1:]:
            image.thumbnail((side, side))
            image.save(buffer := io.BytesIO(), "WEBP", quality=quality, method=2, icc_profile=b"")
            if buffer.tell() <= maximum:
                break
    return buffer.getvalue()
