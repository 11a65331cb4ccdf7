"""Embedding one shard: the unit of work that is spread over the workers."""

import logging
import time
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from weakshot.core.models.backbones import Backbone
from weakshot.core.progress import Event
from weakshot.core.world import World
from weakshot.data_pipes.loader.streams import CentreCrops
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.storage.files import replacing
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.weights import load_backbone
from weakshot.distributed.runtime.devices import WorkerContext, prepare, to_channels_last
from weakshot.distributed.runtime.tracing import tracing
from weakshot.distributed.settings import EngineSettings

logger = logging.getLogger(__name__)


INFERENCE_BATCH = {"cpu": 32, "cuda": 256}


class ShardToEmbed(NamedTuple):
    """A one-shard manifest, the .npy file for its features, and where to write any trace."""

    shard: Manifest
    target: Location
    trace: Location | None = None


@dataclass(frozen=True)
class Embedder:
    """The work for `Workers.map` over `ShardToEmbed`s. It is hashable, so workers cache by it."""

    backbone: Location
    """The folder of a saved network. Its weights must never change, as workers keep them loaded."""
    engine: EngineSettings

    def __call__(self, item: ShardToEmbed, worker: WorkerContext) -> None:
        """Write the half-precision features of the shard's images, in its order."""
        backbone, crops = _loaded(self, worker.world)
        steps, features = -(-len(item.shard) // crops.batch_size), []
        began, waited = time.monotonic(), 0.0
        with (
            torch.inference_mode(),
            closing(crops.batches(item.shard)) as batches,
            tracing(item.trace, steps) as before_step,
        ):
            for _ in range(steps):
                before_step()
                asked_at = time.monotonic()
                images = next(batches)
                waited += time.monotonic() - asked_at
                features.append(backbone(images).half())
                worker.report(Event(len(images)))
        with replacing(item.target) as scratch, scratch.open("wb") as file:
            np.save(file, torch.cat(features).cpu().numpy())
        logger.debug("Embedded %d images of %s", len(item.shard), item.shard.shards[0].path)
        worker.report(Event(waited=waited, spent=time.monotonic() - began))


@lru_cache(maxsize=1)
def _loaded(embedder: Embedder, world: World) -> tuple[Backbone, CentreCrops]:
    """Kept between shards, since a shard is only a few batches on a GPU."""
    backbone = load_backbone(embedder.backbone)
    prepare(backbone, world, embedder.engine)
    to_channels_last(backbone)
    decoder = WorkerContext(world).decoder(embedder.engine, backbone.spec.image_size)
    return backbone, CentreCrops(decoder, backbone.spec.crop, INFERENCE_BATCH[world.device.type])
