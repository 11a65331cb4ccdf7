"""The stage that finds each web image's nearest neighbours within its class."""

from weakshot.core.progress import Listener
from weakshot.data_pipes.loader.features import FeatureStore, UnitRows
from weakshot.data_pipes.storage.locations import Location
from weakshot.distributed.tasks.graphs import NeighbourFiles, find_neighbours
from weakshot.jobs.config.schema import Config
from weakshot.jobs.pipeline.context import RunContext


def unit_rows(config: Config, store: FeatureStore, web: FeatureStore) -> UnitRows:
    """The centre leaves the clean images out, so that every trial shares the neighbours."""
    return UnitRows(store.file, web.mean * config.features.centre)


def neighbours_of(context: RunContext, config: Config, web: FeatureStore) -> NeighbourFiles:
    k = config.relevance.neighbours

    def build(folder: Location, listener: Listener) -> None:
        features, files = unit_rows(config, web, web), NeighbourFiles(folder)
        find_neighbours(context.workers, features, web.class_rows(), k, files, listener)

    depends = (web.fingerprint, config.features.centre, k)
    return NeighbourFiles(
        context.stage("find neighbours", "neighbours", 1, depends, build, len(web)).path
    )
