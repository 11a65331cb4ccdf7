"""Choosing and finding the image-text model that reads the class names."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from weakshot.core.errors import UsageError
from weakshot.core.models.backbones.spec import CONFIG, SHARD_INDEX, download
from weakshot.core.models.text_tower import TextTower
from weakshot.core.progress import Listener
from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.data_pipes.storage.cache import named_copy
from weakshot.data_pipes.storage.files import file_digest, replacing
from weakshot.data_pipes.storage.locations import Location, is_url, locate
from weakshot.data_pipes.storage.store import Artifact
from weakshot.jobs.config import Config, schema
from weakshot.jobs.pipeline import RunContext
from weakshot.jobs.stages.backbone import locate_backbone, store_backbone

NO_MODEL = "none"


def choose_text_model(config: Config) -> str:
    """Return the text model that was given, or else the default for the config's backbone.

    A backbone that the user chose reads the names itself if it can. Nothing more is downloaded.
    """
    if config.text_model or not config.network.pretrained:
        return config.text_model or NO_MODEL
    if config.backbone is None:
        return schema.TEXT_MODEL
    if "/" in config.backbone and not config.backbone.startswith("timm/"):
        with suppress(UsageError):
            _tower(config.backbone)
            return config.backbone
    return NO_MODEL


def is_worth_reading(names: Sequence[Sequence[str]]) -> bool:
    """Whether the text model can add anything, given the phrases that name each class.

    With few classes its features help even without names, since labels then betray few outliers.
    """
    return any(names) or len(names) <= CONSTANTS.max_few_classes


def locate_text_tower(config: Config) -> TextTower:
    """Find the files of the config's text model, downloading them if need be."""
    name = str(config.text_model)
    try:
        return _tower(name)
    except UsageError as error:
        cause = str(error).partition(" Pass --backbone")[0]
        raise UsageError(
            f"The text model {name} cannot be used. {cause} On a machine with a network, run "
            f"`hf download {schema.TEXT_MODEL} --local-dir DIR`, and give that folder as "
            f"--text-model. Or give --text-model {NO_MODEL}, which finds fewer wrong images."
        ) from error


def share_text_model(context: RunContext, config: Config) -> str:
    """Copy a text model from the hub into the store, for hosts without a network.

    Returns what to give as `--text-model`.
    """
    name = str(config.text_model)
    if name == NO_MODEL or is_url(name) or Path(name).is_absolute():
        return name
    tower = locate_text_tower(config)
    files = [tower.config, tower.tokenizer, tower.tokenizer_config, *tower.weights]
    files += [download(name, "preprocessor_config.json")]
    files += [download(name, SHARD_INDEX)] if tower.weights[1:] else []

    def build(folder: Location, listener: Listener) -> None:
        for file in files:
            with replacing(folder / file.name) as scratch:
                shutil.copyfile(file, scratch)

    return str(
        context.stage("copy text model", "text-model", 1, [*map(file_digest, files)], build).path
    )


def store_image_tower(context: RunContext, config: Config) -> Artifact:
    """Save the text model's image tower in the store, as a backbone."""
    size = config.image_size if config.text_model == config.backbone else None
    network = replace(config.network, pretrained=True)
    tower = replace(config, backbone=config.text_model, image_size=size, network=network)
    return store_backbone(context, tower, locate_backbone(tower), "load text model")


def _tower(name: str) -> TextTower:
    if is_url(name) or Path(name).is_absolute() or Path(name, CONFIG).is_file():
        return TextTower.fetched(partial(_in_folder, locate(name)))
    return TextTower.fetched(partial(download, name))


def _in_folder(folder: Location, name: str) -> Path:
    if not (file := folder / name).is_file():
        raise UsageError(f"{folder} has no {name}.")
    return file if isinstance(file, Path) else named_copy(file)
