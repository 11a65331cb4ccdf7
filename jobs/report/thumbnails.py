"""Making each of the report's pictures as sharp as the page's size allows."""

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
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.report.sheets import Picture

PREFIX = "data:image/webp;base64,"
_STEPS = ((160, 70), (128, 60), (96, 50), (72, 40), (48, 40), (32, 30), (16, 20))
"""The long sides and WebP qualities to try, in order, until a thumbnail is small enough."""
_MIN_BYTES_PER_PIXEL = 0.13  # A step that leaves less than this is not worth trying.
_MAX_BYTES, _ROUNDING, _BATCH = 12_000, 50, 64


def add_thumbnails(context: RunContext, packed: Splits, pictures: list[Picture], room: int) -> None:
    """Fill in each picture's `uri`, with no more than `room` bytes in all."""
    keys = sorted({(picture.role, picture.id) for picture in pictures})
    sets = {role: packed[role] for role, _ in keys}
    manifests = {role: images for role, images in sets.items() if isinstance(images, Manifest)}
    each = (room // max(1, len(pictures)) - len(PREFIX) - 4) * 3 // 4
    maximum = min(_MAX_BYTES, each // _ROUNDING * _ROUNDING)

    def build(folder: Location, listener: Listener) -> None:
        made, threads = [], available_cores()
        for role, images in manifests.items():
            rows = images.rows_at([key for of, key in keys if of == role])
            batches = np.split(rows, range(_BATCH, len(rows), _BATCH))
            shrink = partial(_thumbnails, ShardReader(images, blocks=False), maximum)
            for batch in prefetch_map(shrink, batches, threads=threads, depth=2 * threads):
                made += batch
                listener(Event(len(batch)))
        write_table(folder / "thumbnails.parquet", pa.table({"webp": pa.array(made, pa.binary())}))

    depends = ([images.fingerprint for images in manifests.values()], keys, maximum)
    stage = context.stage("draw thumbnails", "thumbnails", 1, depends, build, len(keys))
    stored = read_table(stage.path / "thumbnails.parquet")["webp"].to_pylist()
    by_key = dict(zip(keys, stored, strict=True))
    for picture in pictures:
        picture.uri = PREFIX + base64.b64encode(by_key[picture.role, picture.id]).decode()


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
