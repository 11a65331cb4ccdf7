"""The stage that streams .npz sources into the feature store, in place of packing and embedding."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from weakshot.data_pipes.features import FeatureStore, check_half, open_features, write_features
from weakshot.data_pipes.npz import Archive
from weakshot.data_pipes.samples import Samples, with_distinct_ids
from weakshot.distributed.place import Event, Listener
from weakshot.jobs.inputs import Source, origins
from weakshot.jobs.job import Job


def read_sources(job: Job, sources: list[Source]) -> None:
    """Fill `job.sets` from sources that are all archives."""
    for role in dict.fromkeys(source.role for source in sources):
        archives = [s.content for s in sources if s.role == role and isinstance(s.content, Archive)]
        samples = Samples(
            with_distinct_ids(pa.concat_tables(archive.table for archive in archives))
        )
        job.sets[role] = _read(job, role, archives, samples)
        if role == "web":
            job.origins = origins(samples, [a.path for a in archives], list(map(len, archives)))


def _read(job: Job, role: str, archives: list[Archive], samples: Samples) -> FeatureStore:
    def build(folder: Path, listener: Listener) -> None:
        def chunks() -> Iterator[np.ndarray]:
            for archive in archives:
                first = 0
                for chunk in archive.chunks():
                    yield check_half(chunk, range(first, len(archive)), f"{archive.path}, row ")
                    first += len(chunk)
                    listener(Event(len(chunk)))

        write_features(folder, samples, chunks(), archives[0].width, folder.name)

    depends, rows = [archive.fingerprint for archive in archives], sum(map(len, archives))
    return open_features(job.stage(f"read {role}", "npz", 1, depends, build, rows).path)
