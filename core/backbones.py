"""Image backbones: uint8 pixels in, pooled float32 features out."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from torch import Tensor, nn

from weakshot.core.errors import UsageError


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


class Backbone(nn.Module):
    """A timm network that normalises its own input and runs under its own autocast."""

    mean: Tensor
    inverse_std: Tensor

    def __init__(self, spec: BackboneSpec, net: nn.Module | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.net = net or timm.create_model(spec.architecture, num_classes=0, **spec.options)
        self.autocast = False
        self.batch_statistics = False
        mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in (spec.mean, spec.std))
        self.register_buffer("mean", mean, persistent=False)
        self.register_buffer("inverse_std", 1 / std, persistent=False)
        self.eval()

    def train(self, mode: bool = True) -> "Backbone":
        """Keep the stored statistics by default, so an image's feature ignores its batch mates."""
        super().train(mode)
        self.net.train(mode and self.batch_statistics)
        return self

    def forward(self, images: Tensor) -> Tensor:
        """[B, 3, S, S] in 0-255 -> [B, D]."""
        pixels = (images.contiguous(memory_format=torch.channels_last) - self.mean).mul_(
            self.inverse_std
        )
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.autocast):
            return self.net(pixels).to(self.mean.dtype)


@dataclass(frozen=True)
class BackboneSource:
    """A backbone that has been found but not yet built."""

    spec: BackboneSpec
    weights: Path | None


def find_backbone(name: str, *, image_size: int | None, pretrained: bool) -> BackboneSource:
    """Resolve a timm name, or a folder in timm's hub layout. Only safetensors weights are read."""
    folder = Path(name)
    weights: Path | None = folder / "model.safetensors"
    if (folder / "config.json").is_file() and (folder / "model.safetensors").is_file():
        architecture, options, config = _read_timm_folder(folder)
    else:
        architecture, options, config = name, {}, _look_up(name)
        weights = _download(name, config.get("hf_hub_id")) if pretrained else None
    size = image_size or config["input_size"][-1]
    if config.get("fixed_input_size"):
        options = options | {"img_size": size}
    mean, std = list(config["mean"]), list(config["std"])
    spec = BackboneSpec(architecture, size, min(1, config["crop_pct"]), mean, std, options)
    return BackboneSource(spec, weights if pretrained else None)


def build_backbone(source: BackboneSource) -> Backbone:
    """Load or initialise the weights, and try one image to learn the feature width."""
    spec, weights = source.spec, source.weights
    try:
        net = timm.create_model(
            spec.architecture,
            pretrained=weights is not None,
            pretrained_cfg_overlay={"file": str(weights), "custom_load": False},
            num_classes=0,
            **spec.options,
        )
    except (RuntimeError, SafetensorError) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"{weights} does not hold {spec.architecture} weights: {cause}") from error
    except AssertionError as error:
        raise _wrong_size(spec, error) from error
    try:
        with torch.no_grad():
            feature = Backbone(spec, net)(torch.zeros(1, 3, spec.image_size, spec.image_size))
    except (RuntimeError, AssertionError) as error:
        raise _wrong_size(spec, error) from error
    return Backbone(replace(spec, width=feature.shape[1]), net)


def _wrong_size(spec: BackboneSpec, error: Exception) -> UsageError:
    return UsageError(
        f"{spec.architecture} cannot take {spec.image_size} px images ({error}). "
        "Choose another --image-size."
    )


def _read_timm_folder(folder: Path) -> tuple[str, dict[str, Any], dict[str, Any]]:
    try:
        stored = json.loads((folder / "config.json").read_bytes())
        architecture = stored["architecture"]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{folder / 'config.json'} is not a timm config: it must name an `architecture`."
        ) from error
    config = _look_up(architecture) | stored.get("pretrained_cfg", {})
    return architecture, stored.get("model_args", {}), config


def _look_up(name: str) -> dict[str, Any]:
    family = name.partition(".")[0]
    if timm.is_model(family):
        try:
            if config := timm.models.get_pretrained_cfg(name):
                return config.to_dict()
        except RuntimeError:  # The architecture exists, but not with these weights.
            pass
    near = timm.list_pretrained(f"{family}.*")[:4] or ["resnet18.a1_in1k", "resnet50.a1_in1k"]
    raise UsageError(
        f"--backbone {name} is neither a timm model nor a folder with config.json and "
        f"model.safetensors. Try {', '.join(near)}."
    )


def _download(name: str, repository: str | None) -> Path:
    remedy = (
        "Pass --backbone a folder with timm's config.json and model.safetensors, "
        "or --set network.pretrained=false to train from scratch."
    )
    if not repository or "@" in repository:
        raise UsageError(f"timm publishes no safetensors weights for {name}. {remedy}")
    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # The hub passes on its HTTP client's errors, which share no base.
        raise UsageError(
            f"Could not fetch {repository} from huggingface.co ({type(error).__name__}). {remedy}"
        ) from error
