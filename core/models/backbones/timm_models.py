"""Backbones from timm."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import timm
from torch import nn

from weakshot.core.errors import UsageError
from weakshot.core.models.backbones.spec import (
    REMEDY,
    BackboneSource,
    BackboneSpec,
    download,
    fetch_weights,
)


def from_name(name: str, image_size: int | None, pretrained: bool) -> BackboneSource:
    """Look up a model in timm's registry and, if `pretrained`, download its weights."""
    config = _look_up(name)
    spec, repository = _spec(name, {}, config, image_size), config.get("hf_hub_id")
    if not pretrained:
        return BackboneSource(spec, ())
    if not repository or "@" in repository:
        raise UsageError(f"timm publishes no safetensors weights for {name}. {REMEDY}")
    return BackboneSource(spec, fetch_weights(partial(download, repository)))


def from_config(stored: dict[str, Any], image_size: int | None) -> BackboneSpec:
    """Describe the model of a parsed config.json that is in timm's hub layout."""
    config = _look_up(stored["architecture"]) | stored.get("pretrained_cfg", {})
    return _spec(stored["architecture"], stored.get("model_args", {}), config, image_size)


def create(spec: BackboneSpec, weights: Sequence[Path]) -> nn.Module:
    """Build the model without its classifier. With no `weights`, it starts from random ones."""
    shards = (timm.models.load_state_dict(str(file)) for file in weights)
    state = {name: value for shard in shards for name, value in shard.items()}
    if weights and not state:  # timm would go and download its own.
        raise RuntimeError("it has no tensors")
    # Passed as "pretrained" weights, the state goes through timm's own checkpoint conversion.
    return timm.create_model(
        spec.architecture,
        pretrained=bool(weights),
        pretrained_cfg_overlay={"state_dict": state, "custom_load": False},
        num_classes=0,
        **spec.options,
    )


def _spec(
    architecture: str, options: dict[str, Any], config: dict[str, Any], image_size: int | None
) -> BackboneSpec:
    size = image_size or config["input_size"][-1]
    if config.get("fixed_input_size"):
        options = options | {"img_size": size}
    mean, std = list(config["mean"]), list(config["std"])
    return BackboneSpec(architecture, size, min(1, config["crop_pct"]), mean, std, options)


def _look_up(name: str) -> dict[str, Any]:
    family = name.partition(".")[0]
    if timm.is_model(family):
        try:
            if config := timm.models.get_pretrained_cfg(name):
                return config.to_dict()
        except RuntimeError:  # The architecture exists, but not with these weights.
            pass
    near = timm.list_pretrained(f"{family}.*")[:4] or ["resnet18.a1_in1k", "facebook/dinov2-small"]
    raise UsageError(
        f"--backbone {name} is neither a timm model, a Hugging Face OWNER/NAME nor a folder with "
        f"config.json and model.safetensors. Try {', '.join(near)}."
    )
