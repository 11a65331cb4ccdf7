"""The stage that streams .npz sources into the feature store, in place of packing and embedding."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from weakshot.data_pipes.features import FeatureStore, check_half, open_features, write_features
from weakshot.data_pipes.samples import Samples, with_distinct_ids
from weakshot.data_pipes.sources.npz import Archive
from weakshot.data_pipes.storage.locations import Location
from weakshot.distributed.place import Event, Listener
from weakshot.jobs.class_names import match_names
from weakshot.jobs.inputs import Source, origins
from weakshot.jobs.job import Job


def read_sources(job: Job, sources: list[Source]) -> None:
    """Fill `job.sets` and `job.origins` from sources that are all archives."""
    renames = match_names([(source.name, source.counts) for source in sources]).renames
    for role in dict.fromkeys(source.role for source in sources):
        own = [source for source in sources if source.role == role]
        archives = [
            source.content.renamed(changes)
            for source, changes in zip(sources, renames, strict=True)
            if source.role == role and isinstance(source.content, Archive)
        ]
        samples = Samples(with_distinct_ids(pa.concat_tables(a.table for a in archives)))
        job.sets[role] = _read(job, role, archives, samples)
        job.origins[role] = origins(samples, own, [*map(len, archives)])


def _read(job: Job, role: str, archives: list[Archive], samples: Samples) -> FeatureStore:
    def build(folder: Location, listener: Listener) -> None:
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
