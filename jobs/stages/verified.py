"""The stage that joins the clean images' features with those of reviewed web images."""

import numpy as np
import pyarrow as pa

from weakshot.data_pipes.features import FeatureStore, open_features, write_features
from weakshot.data_pipes.samples import IDENTITY, Samples, with_column
from weakshot.data_pipes.storage.locations import Location
from weakshot.distributed.place import Listener
from weakshot.jobs.job import Job


def with_reviewed(job: Job, clean: FeatureStore, web: FeatureStore) -> FeatureStore:
    """A reviewed image keeps its id, and stands under its true label."""
    known = {key: label for key, label in sorted(job.verified.items()) if label is not None}
    if not known:
        return clean

    def build(folder: Location, listener: Listener) -> None:
        rows = web.rows_at(list(known))
        labels = pa.array(known.values(), pa.large_string())
        reviewed = with_column(web.table.select(IDENTITY).take(rows), "label", labels)
        chunks: list[np.ndarray] = [web.file[rows]]
        chunks += [chunk for _, chunk in clean.half_chunks()]
        joined = Samples(pa.concat_tables([reviewed, clean.table.select(IDENTITY)]))
        write_features(folder, joined, chunks, len(web.mean), folder.name)

    depends = (web.fingerprint, clean.fingerprint, list(known.items()))
    return open_features(job.stage("gather verified", "verified", 1, depends, build).path)
