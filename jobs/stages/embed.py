"""The embed stage, which computes the features that the store lacks, and PCA."""

import torch

from weakshot.core.errors import UsageError
from weakshot.core.models.pca import Projection, fit_projection
from weakshot.core.progress import Event, Listener
from weakshot.data_pipes.loader.feature_cache import FeatureCache
from weakshot.data_pipes.loader.features import FeatureStore, open_features, write_features
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.storage.files import fingerprint
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.store import Artifact
from weakshot.data_pipes.storage.weights import WEIGHTS, load_spec, load_tensors, save_tensors
from weakshot.distributed.tasks.embed import Embedder, split_work
from weakshot.distributed.tasks.features import store_features
from weakshot.jobs.config import Config
from weakshot.jobs.pipeline import RunContext, Splits

VERSION = 3
"""Raise it whenever a change to the code changes the features."""


def embed(
    context: RunContext,
    splits: Splits,
    config: Config,
    role: str,
    backbone: Artifact | None = None,
    by: str = "",
) -> FeatureStore:
    """Return a set's features [N, D], sorted by class and after any PCA, computing them once.

    Args:
        context: Stores the features, and runs the backbone on its workers.
        splits: Holds the set. One that is already features is only projected.
        config: Gives the precision, the decoder and the PCA.
        role: Which set.
        backbone: A trained backbone to use in place of `splits.backbone`. It gets no PCA.
        by: Names that backbone in the stage's title.
    """
    store = embed_unprojected(context, splits, config, role, backbone, by)
    pca = pca_of(context, splits, config, backbone)
    return store if pca is None else project(context, role, store, pca)


def pca_of(
    context: RunContext, splits: Splits, config: Config, backbone: Artifact | None = None
) -> Artifact | None:
    """Return the PCA of the web features, if one is asked for. A trained `backbone` has none."""
    if config.features.pca is None or backbone not in (None, splits.backbone):
        return None
    return fit_pca(context, config, embed_unprojected(context, splits, config, "web"))


def embed_unprojected(
    context: RunContext,
    splits: Splits,
    config: Config,
    role: str,
    backbone: Artifact | None = None,
    by: str = "",
) -> FeatureStore:
    """As `embed`, but without the PCA.

    Only images whose bytes this backbone has not met are embedded, under any name or role.
    """
    images, backbone = splits[role], backbone or splits.backbone
    if isinstance(images, FeatureStore):
        return images
    assert isinstance(images, Manifest)
    assert backbone is not None
    spec, engine = load_spec(backbone.path), config.engine
    numbers = engine.precision + ", compiled" * bool(engine.compile)
    numbers = "int8" if engine.int8 and spec.has_int8 else numbers
    how = (VERSION, backbone.fingerprint, numbers, engine.decoder)  # So no two kinds ever mix.
    title = f"embed {role}" + (f" ({by})" if by and backbone != splits.backbone else "")

    def build(folder: Location, listener: Listener) -> None:
        cache = FeatureCache(context.store.root / "embedded" / fingerprint(how))
        missing = images.only(cache.lacks(images.column("content")))
        listener(Event(len(images) - len(missing), earlier=True))
        work = split_work(missing, context.workers.count, context.trace(title) if missing else None)
        context.workers.map(Embedder(backbone.path, engine, cache), work, listener)
        store_features(context.workers, folder, images, cache, spec.width)

    stage = context.stage(title, "features", VERSION, (how, images.fingerprint), build, len(images))
    return open_features(stage.path)


def fit_pca(context: RunContext, config: Config, web: FeatureStore) -> Artifact:
    """Fit the projection of the web features to `features.pca` dimensions."""
    width = config.features.pca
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

    return context.stage("fit PCA", "pca", 1, (web.fingerprint, width), build, len(web))


def project(context: RunContext, role: str, store: FeatureStore, pca: Artifact) -> FeatureStore:
    """Apply the projection of `fit_pca` to a set's features."""

    def build(folder: Location, listener: Listener) -> None:
        projection = Projection(**load_tensors(pca.path / WEIGHTS))
        chunks = (projection(torch.from_numpy(chunk)).numpy() for _, chunk in store.chunks())
        write_features(folder, store, chunks, len(projection.components), folder.name)
        listener(Event(len(store)))

    depends = (store.fingerprint, pca.fingerprint)
    stage = context.stage(f"project {role}", "projected", 1, depends, build, len(store))
    return open_features(stage.path)
