"""The PCA stages: components of the web features, and each set's features projected onto them."""

import torch

from weakshot.core.errors import UsageError
from weakshot.core.pca import Projection, fit_projection
from weakshot.data_pipes.features import FeatureStore, open_features, write_features
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.weights import WEIGHTS, load_tensors, save_tensors
from weakshot.distributed.place import Event, Listener
from weakshot.jobs.job import Job
from weakshot.jobs.store import Artifact


def fit_pca(job: Job, web: FeatureStore) -> Artifact:
    width = job.config.features.pca
    assert width is not None
    if width > len(web.mean):
        raise UsageError(
            f"features.pca is {width}, but the features are only {len(web.mean)} wide."
        )

    def build(folder: Location, listener: Listener) -> None:
        chunks = (torch.from_numpy(chunk) for _, chunk in web.chunks())
        projection = fit_projection(chunks, torch.from_numpy(web.mean), width)
        save_tensors(folder / WEIGHTS, projection.state_dict())
        listener(Event(len(web)))

    return job.stage("fit PCA", "pca", 1, (web.fingerprint, width), build, len(web))


def project(job: Job, role: str, store: FeatureStore, pca: Artifact) -> FeatureStore:
    def build(folder: Location, listener: Listener) -> None:
        projection = Projection(**load_tensors(pca.path / WEIGHTS))
        chunks = (projection(torch.from_numpy(chunk)).numpy() for _, chunk in store.chunks())
        write_features(folder, store, chunks, len(projection.components), folder.name)
        listener(Event(len(store)))

    depends = (store.fingerprint, pca.fingerprint)
    return open_features(
        job.stage(f"project {role}", "projected", 1, depends, build, len(store)).path
    )
