"""What describes a backbone before it is built."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from weakshot.core.errors import UsageError

CONFIG, WEIGHTS = "config.json", "model.safetensors"
SHARD_INDEX = f"{WEIGHTS}.index.json"
_SHARD_NAME = re.compile(r"[\w.-]+\.safetensors")
_TRANSFORMERS = re.compile("vit|dino|siglip|clip|beit|deit|swin|eva|aim|cait|xcit|hiera|jepa")
REMEDY = (
    f"Pass --backbone a folder with its {CONFIG} and {WEIGHTS}, "
    "or --set network.pretrained=false to train a timm model from scratch."
)


@dataclass(frozen=True)
class BackboneSpec:
    """What rebuilds a backbone, and what it expects of an image."""

    architecture: str
    image_size: int
    crop: float
    """The share of the short side that evaluation keeps."""
    mean: list[float]
    std: list[float]
    options: dict[str, Any] = field(default_factory=dict)
    """timm's keyword arguments for the model, or transformers' whole config."""
    width: int = 0
    """The feature width D. It is 0 until `build_backbone` has measured it."""
    library: str = "timm"

    @property
    def is_transformer(self) -> bool:
        """Whether its name is that of a family of vision transformers."""
        return _TRANSFORMERS.search(self.architecture) is not None

    @property
    def has_int8(self) -> bool:
        """Whether `Int8Vit` can run it. Its accuracy was measured for these two families."""
        options = self.options.get("vision_config") or self.options
        return (
            self.architecture in ("dinov2", "siglip", "siglip_vision_model")
            and options.get("hidden_act", "gelu") in ("gelu", "gelu_pytorch_tanh")
            and options.get("vision_use_head", True)
            and not options.get("use_swiglu_ffn")
            and not any(options.get(key, 0) % 2 for key in ("hidden_size", "intermediate_size"))
        )


@dataclass(frozen=True)
class BackboneSource:
    """A backbone that has been found but not yet built."""

    spec: BackboneSpec
    weights: tuple[Path, ...]
    """One safetensors file, or its shards in one folder. Empty for random weights."""


def fetch_weights(fetch: Callable[[str], Path]) -> tuple[Path, ...]:
    """Return the local paths of a model's weights: one safetensors file, or all its shards.

    `fetch` takes the name of one of the model's files, and returns its path or raises `UsageError`.
    """
    try:
        return (fetch(WEIGHTS),)
    except UsageError as absent:
        try:
            index = fetch(SHARD_INDEX)
        except UsageError:
            raise absent from None
    shards = read_object(index).get("weight_map")
    names = sorted({*map(str, shards.values())}) if isinstance(shards, dict) else []
    # transformers would unpickle a shard with another suffix.
    if not (names and all(map(_SHARD_NAME.fullmatch, names))):
        raise UsageError(f"The `weight_map` of {index} must name .safetensors files beside it.")
    return tuple(map(fetch, names))


def read_object(file: Path) -> dict[str, Any]:
    """Read a JSON file that must hold an object."""
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{file} is not a JSON object. Copy it again.") from error


def download(repository: str, file: str) -> Path:
    """Return the local path of a Hugging Face repository's file, downloading it if needed."""
    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # The hub passes on its HTTP client's errors, which share no base.
        raise UsageError(
            f"Could not fetch {file} of {repository} from huggingface.co "
            f"({type(error).__name__}). {REMEDY}"
        ) from error
