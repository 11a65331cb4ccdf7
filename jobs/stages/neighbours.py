"""The stage that finds each web image's nearest neighbours within its class."""

from weakshot.core.progress import Listener
from weakshot.data_pipes.loader.features import FeatureStore, UnitRows
from weakshot.data_pipes.storage.locations import Location
from weakshot.distributed.tasks.graphs import NeighbourFiles, find_neighbours
from weakshot.jobs.pipeline.context import Job


def unit_rows(job: Job, store: FeatureStore, web: FeatureStore) -> UnitRows:
    """The centre leaves the clean images out, so that every trial shares the neighbours."""
    return UnitRows(store.file, web.mean * job.config.features.centre)


def neighbours_of(job: Job, web: FeatureStore) -> NeighbourFiles:
    k = job.config.relevance.neighbours

    def build(folder: Location, listener: Listener) -> None:
        features, files = unit_rows(job, web, web), NeighbourFiles(folder)
        find_neighbours(job.workers, features, web.class_rows(), k, files, listener)

    depends = (web.fingerprint, job.config.features.centre, k)
    return NeighbourFiles(
        job.stage("find neighbours", "neighbours", 1, depends, build, len(web)).path
    )
