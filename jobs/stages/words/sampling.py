"""The image-text model's features: measured on a sample, and inferred for the other images."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from weakshot.core.models.kernel_ridge import KernelRidge
from weakshot.core.progress import Event, Listener
from weakshot.data_pipes.loader.features import (
    CHUNK_ROWS,
    FeatureStore,
    open_features,
    write_features,
)
from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.store import Artifact
from weakshot.jobs.config import Config
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.stages.embed import embed_unprojected
from weakshot.jobs.stages.subsets import keep_rows

MIN_SAMPLE, SAMPLE_PER_CLASS = 3000, 30
"""The web images that the model sees by default, in all and of each class. Inferred from 10 a
class, an untypical right image passes for a wrong one."""
MAX_FITTED = 6000
"""The sampled images of one regression, whose kernel then takes 140 MiB. Classes with more in all
are split into blocks, each with a regression of its own."""


class Embedded(NamedTuple):
    """The image-text model's features, measured or inferred."""

    stores: dict[str, FeatureStore]
    """Of every web and clean image, by role."""
    sample: FeatureStore
    """Of the web images that the model really saw."""


def embed_or_infer(
    context: RunContext, splits: Splits, config: Config, roles: list[str], network: Artifact
) -> Embedded:
    """Embed a small set whole. Of a large one, embed a sample, and infer the rest from it."""

    def embed(sets: Splits, role: str) -> FeatureStore:
        return embed_unprojected(context, sets, config, role, network, "text model")

    web = splits["web"]
    kept = even_sample(web, config.names.images)
    if kept.all() or network == splits.backbone:
        stores = {role: embed(splits, role) for role in roles}
        return Embedded(stores, stores["web"])
    sample = embed(keep_rows(context, splits, "web", kept & ~web.among(splits.withheld)), "web")
    known = {role: embed_unprojected(context, splits, config, role) for role in roles}
    stores = {role: _infer(context, role, known[role], known["web"], sample) for role in roles}
    return Embedded(stores, sample)


def even_sample(web: Samples, size: int | None = None) -> np.ndarray:
    """Mask `size` rows, evenly from the classes. Ids are hashes, so the lowest are a fair draw."""
    size = size or max(MIN_SAMPLE, SAMPLE_PER_CLASS * len(web.classes))
    labels = web.labels(web.classes)
    order = np.lexsort((web.column("id"), labels))
    ranks = np.arange(len(web)) - np.searchsorted(labels[order], labels[order])
    kept = np.zeros(len(web), bool)
    kept[order[np.argsort(ranks, kind="stable")[:size]]] = True
    return kept


def _infer(
    context: RunContext, role: str, store: FeatureStore, web: FeatureStore, sample: FeatureStore
) -> FeatureStore:
    """Predict the image-text model's features of `store` from the backbone's."""
    device, in_web = context.workers.device, web.rows_of(sample)

    def chunks(listener: Listener) -> Iterator[np.ndarray]:
        for rows, fitted in _blocks(store, sample):
            pairs = (web.file[in_web[fitted]], sample.file[fitted])
            ridge = KernelRidge.fit(*(torch.from_numpy(x).to(device).float() for x in pairs))
            for start in range(0, len(rows), CHUNK_ROWS):
                chunk = store.file.read(rows[start : start + CHUNK_ROWS])
                yield ridge(torch.from_numpy(chunk).to(device)).cpu().numpy()
                listener(Event(len(chunk)))

    def build(folder: Location, listener: Listener) -> None:
        write_features(folder, store, chunks(listener), len(sample.mean), folder.name)

    depends = (store.fingerprint, web.fingerprint, sample.fingerprint)
    title = f"infer {role} (text model)"
    return open_features(context.stage(title, "inferred", 2, depends, build, len(store)).path)


def _blocks(store: FeatureStore, sample: FeatureStore) -> Iterator[tuple[range, np.ndarray]]:
    """Yield the rows of `store` in runs of whole classes, each with the sample's rows to fit on."""
    count = -(-len(sample) // MAX_FITTED)
    by_class = np.array([rows.start for rows in sample.class_rows()]) * count // len(sample)
    # A class that the sample lacks joins the block of the class before it.
    places = np.searchsorted(sample.classes, store.classes, "right").clip(1) - 1
    blocks = np.repeat(by_class[places], store.counts)
    sampled = np.repeat(by_class, sample.counts)
    for block in np.unique(blocks):
        fitted = np.flatnonzero(sampled == block)
        rows = range(*np.searchsorted(blocks, [block, block + 1]))
        yield rows, fitted[np.linspace(0, len(fitted) - 1, min(len(fitted), MAX_FITTED), dtype=int)]
