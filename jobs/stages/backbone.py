"""The backbone stage: weights are fetched once into the store, so workers need no network."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from weakshot.core.errors import UsageError
from weakshot.core.models.backbones import Backbone, BackboneSource, build_backbone, find_backbone
from weakshot.core.progress import Listener
from weakshot.data_pipes.storage.cache import local_copy, named_copy
from weakshot.data_pipes.storage.files import file_digest
from weakshot.data_pipes.storage.locations import Location, locate
from weakshot.data_pipes.storage.remote import Remote
from weakshot.data_pipes.storage.store import Artifact
from weakshot.data_pipes.storage.weights import (
    DESCRIPTION,
    WEIGHTS,
    load_backbone,
    load_spec,
    save_network,
)
from weakshot.jobs.config import Config
from weakshot.jobs.pipeline import RunContext


def locate_backbone(config: Config) -> BackboneSource:
    """Find the architecture and weights of the config's backbone, downloading them if need be.

    It may be a model's name, a folder that holds one, or the model folder of an earlier run.
    """
    folder = locate(config.backbone_name)
    if not (folder / DESCRIPTION).is_file():
        return find_backbone(
            config.backbone_name,
            image_size=config.image_size,
            pretrained=config.network.pretrained,
            fetch=partial(_fetch, folder) if isinstance(folder, Remote) else None,
        )
    spec = load_spec(folder)
    size = config.image_size or spec.image_size
    if size != spec.image_size and "img_size" in spec.options:
        raise UsageError(
            f"{folder} takes {spec.image_size} px images only. Leave out --image-size."
        )
    weights = (local_copy(folder / WEIGHTS),) if config.network.pretrained else ()
    return BackboneSource(replace(spec, image_size=size), weights)


def _fetch(folder: Remote, name: str) -> Path:
    if not (folder / name).is_file():
        raise UsageError(f"--backbone {folder} has no {name}. Copy that there too.")
    return named_copy(folder / name)


def store_backbone(
    context: RunContext, config: Config, source: BackboneSource, title: str = "load backbone"
) -> Artifact:
    """Save the backbone that `locate_backbone` found in the store, in weakshot's own format."""
    given = locate(config.backbone_name)
    stored = context.store.find("backbone", given.name) if source.spec.width else None
    if stored and stored.path == given and load_spec(given) == source.spec:
        return stored  # Its fingerprint stands, and so do the stages made with it.

    def build(folder: Location, listener: Listener) -> None:
        if source.weights and source.spec.width:  # Only our own models know theirs.
            backbone = Backbone(source.spec, load_backbone(given).net)
        else:
            torch.default_generator.manual_seed(config.seed)
            backbone = build_backbone(source)
        save_network(folder, backbone.state_dict(prefix="backbone."), backbone.spec)

    weights = "".join(map(file_digest, source.weights)) or config.seed
    return context.stage(title, "backbone", 1, (source.spec, weights), build)
