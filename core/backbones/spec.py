"""What describes a backbone before it is built."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from weakshot.core.errors import UsageError

CONFIG, WEIGHTS = "config.json", "model.safetensors"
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
    width: int = 0
    library: str = "timm"


@dataclass(frozen=True)
class BackboneSource:
    """A backbone that has been found but not yet built."""

    spec: BackboneSpec
    weights: Path | None


def download(repository: str, file: str) -> Path:
    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # The hub passes on its HTTP client's errors, which share no base.
        raise UsageError(
            f"Could not fetch {file} of {repository} from huggingface.co "
            f"({type(error).__name__}). {REMEDY}"
        ) from error
