"""From what a user typed to a backbone's description and weights."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from weakshot.core.errors import UsageError
from weakshot.core.models.backbones.spec import (
    CONFIG,
    BackboneSource,
    download,
    fetch_weights,
    read_object,
)

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def find_backbone(
    name: str,
    *,
    image_size: int | None,
    pretrained: bool,
    fetch: Callable[[str], Path] | None = None,
) -> BackboneSource:
    """Resolve a backbone's name to its description and its local safetensors files.

    Args:
        name: A timm model, a Hugging Face OWNER/NAME, or a folder that is a copy of a repository.
        image_size: The side of the input images. None takes the model's own.
        pretrained: Whether to fetch the weights as well as the description.
        fetch: For a copy that is not on this disk. Given a file's name, it brings that file into
            one local folder and returns its path.
    """
    from weakshot.core.models.backbones import timm_models

    if Path(name, CONFIG).is_file():
        fetch = partial(_in_folder, Path(name))
    elif _REPOSITORY.fullmatch(name) and not name.startswith("timm/"):
        fetch = partial(download, name)
    elif fetch is None:
        return timm_models.from_name(name.removeprefix("timm/"), image_size, pretrained)
    config = read_object(fetch(CONFIG))
    # Both libraries call the file config.json, so its keys say which of them wrote it.
    if "architecture" in config:
        spec = timm_models.from_config(config, image_size)
    elif "model_type" in config:
        from weakshot.core.models.backbones import transformers_models

        processor = read_object(fetch("preprocessor_config.json"))
        spec = transformers_models.from_config(config, processor, image_size)
    else:
        raise UsageError(
            f"The {CONFIG} of {name} names neither a timm `architecture` nor a transformers "
            "`model_type`."
        )
    return BackboneSource(spec, fetch_weights(fetch) if pretrained else ())


def _in_folder(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        raise UsageError(f"--backbone {folder} has no {name}. Copy that there too.")
    return folder / name
