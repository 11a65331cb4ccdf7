"""Embedding one shard: the unit of work that is spread over the workers."""

from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from weakshot.core.backbones import Backbone
from weakshot.core.peers import Peers
from weakshot.data_pipes.files import replacing
from weakshot.data_pipes.loader import CentreCrops
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.weights import load_backbone
from weakshot.distributed.place import Event, Place, prepare, to_channels_last
from weakshot.distributed.settings import EngineSettings

INFERENCE_BATCH = {"cpu": 32, "cuda": 256}


@dataclass(frozen=True)
class Embedder:
    backbone: Location
    """A finished artifact, whose weights never change."""
    engine: EngineSettings

    def __call__(self, item: tuple[Manifest, Location], place: Place) -> None:
        """Write the half-precision features of the shard's images, in its order."""
        shard, target = item
        backbone, crops = _loaded(self, place.peers)
        features = []
        with torch.inference_mode(), closing(crops.batches(shard)) as batches:
            for images in batches:
                features.append(backbone(images).half())
                place.report(Event(len(images)))
        with replacing(target) as scratch, scratch.open("wb") as file:
            np.save(file, torch.cat(features).cpu().numpy())


@lru_cache(maxsize=1)
def _loaded(embedder: Embedder, peers: Peers) -> tuple[Backbone, CentreCrops]:
    """Kept between shards, since a shard is only a few batches on a GPU."""
    backbone = load_backbone(embedder.backbone)
    prepare(backbone, peers, embedder.engine)
    to_channels_last(backbone)
    decoder = Place(peers).decoder(embedder.engine, backbone.spec.image_size)
    return backbone, CentreCrops(decoder, backbone.spec.crop, INFERENCE_BATCH[peers.device.type])
