"""The report's pictures, each as large and as sharp as the page's size allows."""

import base64
import io
from functools import partial

import numpy as np
import pyarrow as pa
from PIL import Image

from weakshot.core.progress import Event, Listener
from weakshot.data_pipes.loader.reader import ShardReader
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.storage.files import read_table, write_table
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.threads import available_cores, prefetch_map
from weakshot.jobs.pipeline.context import RunContext
from weakshot.jobs.pipeline.splits import Splits
from weakshot.jobs.report.sheets import Picture

PREFIX = "data:image/webp;base64,"
_STEPS = ((160, 70), (128, 60), (96, 50), (72, 40), (48, 40), (32, 30), (16, 20))
"""The long side, and the quality."""
_MIN_BYTES_PER_PIXEL = 0.13  # A step that leaves less than this is not worth trying.
_MAX_BYTES, _ROUNDING, _BATCH = 12_000, 50, 64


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
