"""The duplicates stage: which images of all of a run's sets are copies of one another."""

import numpy as np
import pyarrow as pa

from weakshot.core.duplicates import exact_copies, near_copies, row_digests
from weakshot.core.sketch import SKETCH_BYTES
from weakshot.data_pipes.features import FeatureStore
from weakshot.data_pipes.files import read_table, write_table
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.storage.locations import Location
from weakshot.distributed.place import Event, Listener
from weakshot.jobs.job import Job


def find_groups(job: Job) -> dict[str, np.ndarray]:
    """By role, a number for each row, shared by copies: the first's row, with sets end to end."""
    sets = [
        samples for samples in job.sets.values() if isinstance(samples, Manifest | FeatureStore)
    ]
    cuts, total = np.cumsum([*map(len, sets)])[:-1], sum(map(len, sets))

    def build(folder: Location, listener: Listener) -> None:
        if stores := [store for store in sets if isinstance(store, FeatureStore)]:
            digests = [row_digests(rows) for store in stores for _, rows in store.half_chunks()]
            groups = exact_copies(np.concatenate(digests))
        else:
            sketches = np.empty((total, SKETCH_BYTES), np.uint8)
            for images, own in zip(sets, np.split(sketches, cuts), strict=True):
                assert isinstance(images, Manifest)
                images.sketches(own)
            groups = near_copies(sketches)
        write_table(folder / "groups.parquet", pa.table({"group": groups}))
        listener(Event(total))

    depends = [samples.fingerprint for samples in sets]
    stage = job.stage("find duplicates", "duplicates", 1, depends, build, total)
    groups = read_table(stage.path / "groups.parquet")["group"].to_numpy()
    return dict(zip(job.sets, np.split(groups, cuts), strict=True))
