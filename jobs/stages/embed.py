"""The embed stage, which computes features by shard and regroups them by class, and PCA."""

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
from weakshot.data_pipes.storage.store import Artifact
from weakshot.data_pipes.storage.weights import WEIGHTS, load_spec, load_tensors, save_tensors
from weakshot.data_pipes.threads import prefetch_map
from weakshot.distributed.tasks.embed import Embedder, ShardToEmbed
from weakshot.jobs.config import Config
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.stages.subsets import keep_rows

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

    Each shard's features are stored too, so a set that has grown embeds only its new shards.
    """
    images, backbone = splits[role], backbone or splits.backbone
    if isinstance(images, FeatureStore):
        return images
    assert isinstance(images, Manifest)
    assert backbone is not None
    how = _how(config, backbone)
    title = f"embed {role}" + (f" ({by})" if by and backbone != splits.backbone else "")

    def build(folder: Location, listener: Listener) -> None:
        shards = images.by_shard()
        paths = [_shard_features(context, config, backbone, shard) for shard in shards]
        present = set(paths[0].parent.glob("*.npy"))
        missing = {p: shard for shard, p in zip(shards, paths, strict=True) if p not in present}
        listener(Event(len(images) - sum(map(len, missing.values())), earlier=True))
        work = [
            ShardToEmbed(shard, path, None if number else context.trace(title))
            for number, (path, shard) in enumerate(missing.items())
        ]
        context.workers.map(Embedder(backbone.path, config.engine), work, listener)
        width = load_spec(backbone.path).width
        write_features(
            folder, images, prefetch_map(_load, paths, threads=4, depth=8), width, folder.name
        )

    stage = context.stage(title, "features", VERSION, (how, images.fingerprint), build, len(images))
    return open_features(stage.path)


def keep_embedded(
    context: RunContext,
    splits: Splits,
    config: Config,
    role: str,
    kept: np.ndarray,
    backbone: Artifact | None = None,
) -> Splits:
    """As `keep_rows`, but also store the kept rows' features, so they are not embedded again.

    They are the features of `backbone`, which is `splits.backbone` by default.
    """
    backbone = backbone or splits.backbone
    store = embed_unprojected(context, splits, config, role, backbone)
    splits = keep_rows(context, splits, role, kept)
    if isinstance(images := splits[role], Manifest) and backbone is not None:
        for shard in images.by_shard():
            if not (path := _shard_features(context, config, backbone, shard)).exists():
                with replacing(path) as scratch, scratch.open("wb") as file:
                    np.save(file, store.file[store.rows_of(shard)])
    return splits


def _how(config: Config, backbone: Artifact) -> tuple[object, ...]:
    """All that features depend on, besides their images."""
    return VERSION, backbone.fingerprint, config.engine.precision, config.engine.decoder


def _shard_features(
    context: RunContext, config: Config, backbone: Artifact, shard: Manifest
) -> Location:
    name = fingerprint(_how(config, backbone), shard.fingerprint)
    return context.store.root / "shard-features" / f"{name}.npy"


def _load(path: Location) -> np.ndarray:
    return np.load(io.BytesIO(path.read_bytes()))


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
