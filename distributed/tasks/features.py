"""Writing a feature store from the cache of features, with a task for each of its parts."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from weakshot.data_pipes.loader.feature_cache import CachedRows, FeatureCache
from weakshot.data_pipes.loader.feature_files import FIRST_PART, part_path, part_rows, write_part
from weakshot.data_pipes.loader.features import describe_parts
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.storage.locations import Location
from weakshot.distributed.runtime.devices import WorkerContext
from weakshot.distributed.workers.base import Workers


class _Part(NamedTuple):
    path: Location
    labels: np.ndarray
    names: pa.Array
    features: CachedRows


def store_features(
    workers: Workers, folder: Location, images: Manifest, cache: FeatureCache, width: int
) -> None:
    """Write the store of `images`, whose features [N, width] are all in the `cache`."""
    found, labels = cache.find(images.column("content")), images.labels(images.classes)
    parts = [
        _Part(
            part_path(folder / FIRST_PART, number),
            labels[rows.start : rows.stop],
            # Pickling a slice would send the whole column.
            pa.concat_arrays(images.table["source"][rows.start : rows.stop].chunks),
            found.between(rows.start, rows.stop),
        )
        for number, rows in enumerate(part_rows(len(images), width))
    ]
    workers = workers if len(parts) > 1 else workers.in_process  # Sooner than Ray would start.
    describe_parts(folder, images, workers.map(partial(_write, width), parts), folder.name)


def _write(width: int, part: _Part, worker: WorkerContext) -> np.ndarray:
    order, chunks = part.features.read()
    return write_part(part.path, part.labels, part.names.take(order), chunks, width, order)
