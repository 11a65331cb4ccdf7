"""Embedding a run of images: the unit of work that is spread over the workers."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from weakshot.core.progress import Event
from weakshot.core.world import World
from weakshot.data_pipes.loader.feature_cache import FeatureCache
from weakshot.data_pipes.loader.streams import CentreCrops
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.weights import load_backbone
from weakshot.distributed.runtime.devices import (
    WorkerContext,
    compiles_on_gpu,
    fit_to_device,
    prepare,
    to_channels_last,
)
from weakshot.distributed.runtime.tracing import tracing
from weakshot.distributed.settings import EngineSettings
from weakshot.distributed.workers.base import Workers

logger = logging.getLogger(__name__)

Network = Callable[[Tensor], Tensor]
MIN_BATCH, MAX_BATCH = 32, 256
SEGMENT_IMAGES = 1024
"""The images whose features are stored together, and so the most that an interruption loses."""
MAX_TASK_SEGMENTS = 32
"""A task's first read and last write are not overlapped. On a GPU they take a segment's time."""
MIN_COMPILED_IMAGES = 1_000_000
"""Compiling takes a minute or so, which is what it may save on about this many images."""
TASKS_PER_WORKER = 4
"""Several, so that a slow worker does not hold the others up."""


def inference_batch(device: torch.device) -> int:
    """Return the images that a network takes at once, a power of two that divides a segment.

    A CPU gets at least four for each thread.
    """
    wanted = 4 * torch.get_num_threads() if device.type == "cpu" else MAX_BATCH
    return min(MAX_BATCH, max(MIN_BATCH, 1 << (wanted - 1).bit_length()))


def fit_to_workers(settings: EngineSettings, workers: Workers) -> EngineSettings:
    """Resolve the precision and `int8` on one worker for all, so that their features are alike."""
    if settings.precision != "auto" and not settings.int8:
        return settings
    return workers.map(_fit_to_worker, [settings])[0]


def _fit_to_worker(settings: EngineSettings, worker: WorkerContext) -> EngineSettings:
    return fit_to_device(settings, worker.world.device)


def with_compilation(settings: EngineSettings, workers: Workers, images: int) -> EngineSettings:
    """Resolve `compile` for a whole run of so many images, so that all its features are alike."""
    if settings.compile is not None:
        return settings
    pays = images >= MIN_COMPILED_IMAGES and workers.map(_compiles, [None])[0]
    return replace(settings, compile=pays)


def _compiles(_: None, worker: WorkerContext) -> bool:
    return compiles_on_gpu(worker.world.device)


class ImagesToEmbed(NamedTuple):
    """One task's images, and where to write any trace."""

    images: Manifest
    trace: Location | None = None


def split_work(images: Manifest, workers: int, trace: Location | None) -> list[ImagesToEmbed]:
    """Cut the images into tasks of whole segments. The first one is traced.

    The segments do not depend on the number of workers, so neither does any batch.
    """
    segments = -(-len(images) // SEGMENT_IMAGES)
    size = SEGMENT_IMAGES * min(MAX_TASK_SEGMENTS, max(1, segments // (TASKS_PER_WORKER * workers)))
    cuts = pairwise([*range(0, len(images), size), len(images)])
    return [ImagesToEmbed(images.between(a, b), None if a else trace) for a, b in cuts]


@dataclass(frozen=True)
class Embedder:
    """The work for `Workers.map` over `ImagesToEmbed`."""

    backbone: Location
    """The folder of a saved network. Its weights must never change, as workers keep them loaded."""
    engine: EngineSettings
    cache: FeatureCache

    def __call__(self, item: ImagesToEmbed, worker: WorkerContext) -> None:
        """Add the features of the images to the cache."""
        network, crops = load_network(self.backbone, self.engine, worker.world)
        embed_into(self.cache, network, crops, item, worker)


def embed_into(
    cache: FeatureCache,
    network: Network,
    crops: CentreCrops,
    item: ImagesToEmbed,
    worker: WorkerContext,
) -> None:
    """Read, decode, embed and store, each while the others work on other batches."""
    keys = item.images.column("content")
    segments = np.split(keys, range(SEGMENT_IMAGES, len(keys), SEGMENT_IMAGES))
    while segments and cache.has(segments[0]):  # A lost worker has done these.
        segments.pop(0)
    if not segments:
        return
    images = item.images.between(len(keys) - sum(map(len, segments)), len(keys))
    began, waited = time.monotonic(), 0.0
    writes: list[Future[None]] = []

    def store(segment: np.ndarray, features: Tensor) -> None:
        cache.add(segment, features.cpu().numpy())

    with (
        torch.inference_mode(),
        ThreadPoolExecutor(4, "weakshot-store") as writers,
        closing(crops.batches(images)) as batches,
        tracing(item.trace, -(-len(images) // crops.batch_size)) as before_step,
    ):
        for segment in segments:
            parts = []
            for _ in range(0, len(segment), crops.batch_size):
                before_step()
                asked_at = time.monotonic()
                pixels = next(batches)
                waited += time.monotonic() - asked_at
                parts.append(network(pixels).half())
                worker.report(Event(len(pixels)))
            writes.append(writers.submit(store, segment, torch.cat(parts)))
            while writes and writes[0].done():
                writes.pop(0).result()
        for write in writes:
            write.result()
    logger.debug("Embedded %d images from %s on", len(images), images.shards[0].path)
    worker.report(Event(waited=waited, spent=time.monotonic() - began))


@lru_cache(maxsize=2)
def load_network(
    folder: Location, engine: EngineSettings, world: World
) -> tuple[Network, CentreCrops]:
    """Return a saved backbone and its decoder.

    They are kept between tasks, since a task is only seconds on a GPU.
    """
    backbone = load_backbone(folder)
    spec = backbone.spec
    network: Network = backbone
    if engine.int8 and spec.has_int8:
        from weakshot.core.models.backbones.int8_vit import Int8Vit  # A GPU has no need of Numba.

        network, world = Int8Vit(backbone), World()
    else:
        prepare(backbone, world, engine)
        to_channels_last(backbone)
        if engine.compile:
            network = partial(_padded, backbone, inference_batch(world.device))
    decoder = WorkerContext(world).decoder(engine, spec.image_size)
    return network, CentreCrops(decoder, spec.crop, inference_batch(world.device))


def _padded(network: Network, size: int, pixels: Tensor) -> Tensor:
    """Give every batch one shape and layout, since each new one would be compiled again."""
    whole = torch.zeros(size, *pixels.shape[1:], dtype=pixels.dtype, device=pixels.device)
    whole = whole.contiguous(memory_format=torch.channels_last)
    whole[: len(pixels)] = pixels
    return network(whole)[: len(pixels)]
