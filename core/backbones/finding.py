"""From what a user typed to a backbone's description and weights."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from weakshot.core.backbones.spec import CONFIG, WEIGHTS, BackboneSource, download
from weakshot.core.errors import UsageError

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def find_backbone(name: str, *, image_size: int | None, pretrained: bool) -> BackboneSource:
    """Resolve a timm name, a Hugging Face repository or a copy of one. Weights are safetensors."""
    from weakshot.core.backbones import timm_models  # Seconds that a run on features is spared.

    fetch: Callable[[str], Path]
    if Path(name, CONFIG).is_file():
        fetch = partial(_in_folder, Path(name))
    elif _REPOSITORY.fullmatch(name) and not name.startswith("timm/"):
        fetch = partial(download, name)
    else:
        return timm_models.from_name(name.removeprefix("timm/"), image_size, pretrained)
    config = _read(fetch(CONFIG))
    if "architecture" in config:
        spec = timm_models.from_config(config, image_size)
    elif "model_type" in config:
        from weakshot.core.backbones import transformers_models

        processor = _read(fetch("preprocessor_config.json"))
        spec = transformers_models.from_config(config, processor, image_size)
    else:
        raise UsageError(
            f"The {CONFIG} of {name} names neither a timm `architecture` nor a transformers "
            "`model_type`."
        )
    return BackboneSource(spec, fetch(WEIGHTS) if pretrained else None)


def _in_folder(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        raise UsageError(f"--backbone {folder} has no {name}. Copy that there too.")
    return folder / name


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{file} is not a JSON object. Copy it again.") from error
