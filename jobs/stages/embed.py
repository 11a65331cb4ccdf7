"""The embed stage: features are computed and kept by shard, then regrouped by class."""

import io

import numpy as np
import torch

from weakshot.core.errors import UsageError
from weakshot.core.models.pca import Projection, fit_projection
from weakshot.core.progress import Event, Listener
from weakshot.data_pipes.loader.features import FeatureStore, open_features, write_features
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.storage.files import fingerprint, replacing
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.weights import WEIGHTS, load_spec, load_tensors, save_tensors
from weakshot.data_pipes.threads import prefetch_map
from weakshot.distributed.tasks.embed import Embedder, ShardToEmbed
from weakshot.jobs.pipeline.context import Job
from weakshot.jobs.pipeline.store import Artifact
from weakshot.jobs.stages.subsets import keep_only

VERSION = 3


def embed(job: Job, role: str, backbone: Artifact | None, by: str = "") -> FeatureStore:
    """The features of a set under a backbone, which `by` names unless it is the given one."""
    store = embed_unprojected(job, role, backbone, by)
    pca = pca_of(job, backbone)
    return store if pca is None else project(job, role, store, pca)


def pca_of(job: Job, backbone: Artifact | None) -> Artifact | None:
    """The projection of this backbone's features. Only the given backbone can have one."""
    if job.config.features.pca is None or backbone != job.backbone:
        return None
    return fit_pca(job, embed_unprojected(job, "web", backbone))


def embed_unprojected(job: Job, role: str, backbone: Artifact | None, by: str = "") -> FeatureStore:
    images = job.sets[role]
    if isinstance(images, FeatureStore):
        return images
    assert isinstance(images, Manifest)
    assert backbone is not None
    how = _how(job, backbone)
    title = f"embed {role}" + (f" ({by})" if by and backbone != job.backbone else "")

    def build(folder: Location, listener: Listener) -> None:
        shards = images.by_shard()
        paths = [_shard_features(job, backbone, shard) for shard in shards]
        present = set(paths[0].parent.glob("*.npy"))
        missing = {p: shard for shard, p in zip(shards, paths, strict=True) if p not in present}
        listener(Event(len(images) - sum(map(len, missing.values())), earlier=True))
        work = [
            ShardToEmbed(shard, path, None if number else job.trace(title))
            for number, (path, shard) in enumerate(missing.items())
        ]
        job.workers.map(Embedder(backbone.path, job.config.engine), work, listener)
        width = load_spec(backbone.path).width
        write_features(
            folder, images, prefetch_map(_load, paths, threads=4, depth=8), width, folder.name
        )

    stage = job.stage(title, "features", VERSION, (how, images.fingerprint), build, len(images))
    return open_features(stage.path)


def keep_embedded(job: Job, role: str, kept: np.ndarray) -> None:
    """Narrow a set that the given backbone has embedded, so that it need not be embedded again."""
    store = embed_unprojected(job, role, job.backbone)
    keep_only(job, role, kept)
    if isinstance(images := job.sets[role], Manifest) and job.backbone is not None:
        for shard in images.by_shard():
            if not (path := _shard_features(job, job.backbone, shard)).exists():
                with replacing(path) as scratch, scratch.open("wb") as file:
                    np.save(file, store.file[store.rows_of(shard)])


def _how(job: Job, backbone: Artifact) -> tuple[object, ...]:
    """All that features depend on, besides their images."""
    return VERSION, backbone.fingerprint, job.config.engine.precision, job.config.engine.decoder


def _shard_features(job: Job, backbone: Artifact, shard: Manifest) -> Location:
    name = fingerprint(_how(job, backbone), shard.fingerprint)
    return job.store.root / "shard-features" / f"{name}.npy"


def _load(path: Location) -> np.ndarray:
    return np.load(io.BytesIO(path.read_bytes()))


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
