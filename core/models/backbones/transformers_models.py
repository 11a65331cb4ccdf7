"""Backbones from Hugging Face transformers. No code from a repository is ever run."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from weakshot.core.errors import UsageError
from weakshot.core.models.backbones.spec import BackboneSpec

LIBRARY = "transformers"
_DEFAULT_SIZE = 224


class Pooled(nn.Module):
    """Wraps a model to return [B, D]: its pooled output, or else its class token."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        if hasattr(getattr(model, "pooler", None), "dense"):  # Classifiers leave it untrained.
            model.pooler = None  # type: ignore[assignment]
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resizes else {}
        for module in model.modules():
            if isinstance(module, nn.MultiheadAttention) and module.batch_first:
                module.register_forward_pre_hook(_sequence_major)

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.model(pixel_values=pixels, **self._options)
        pooled = getattr(output, "pooler_output", None)
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)


def _sequence_major(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Store each input [B, L, D] with L outermost, which is how torch's attention reads it.

    Otherwise its projection copies the weights once for each token. In SigLIP's pooling head that
    took 30% of the whole network's time on a CPU.
    """
    return tuple(x.transpose(0, 1).contiguous().transpose(0, 1) for x in inputs[:3]) + inputs[3:]


def from_config(
    config: dict[str, Any], processor: dict[str, Any], image_size: int | None
) -> BackboneSpec:
    """Describe the model of a parsed config.json and preprocessor_config.json."""
    kind = config["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise UsageError(
            f"transformers {transformers.__version__} has no model type {kind!r}, and a "
            "repository's own code is never run. Choose another --backbone."
        )
    resized = _side(processor.get("size")) or _DEFAULT_SIZE
    cropped = processor.get("do_center_crop", True) and _side(processor.get("crop_size"))
    crop = processor.get("crop_pct") or (cropped or resized) / resized
    mean, std = (
        processor.get(key, [0.5] * 3) if processor.get("do_normalize", True) else [neutral] * 3
        for key, neutral in (("image_mean", 0.0), ("image_std", 1.0))
    )
    options = {k: v for k, v in config.items() if k not in ("id2label", "label2id", "auto_map")}
    size = image_size or cropped or resized
    return BackboneSpec(kind, size, min(1, crop), mean, std, options, library=LIBRARY)


def create(spec: BackboneSpec, weights: Sequence[Path]) -> nn.Module:
    """Build the model or, if it has two towers as CLIP does, its image tower.

    With no `weights`, it starts from random ones.
    """
    with quiet():  # It would warn of a text tower's token ids.
        config = transformers.CONFIG_MAPPING[spec.architecture].from_dict(dict(spec.options))
    config = getattr(config, "vision_config", config)
    kind = transformers.MODEL_MAPPING.get(type(config), None)
    if kind is None or kind.main_input_name != "pixel_values":
        raise UsageError(f"A {spec.architecture} model takes no images. Choose another --backbone.")
    if not weights:
        return Pooled(kind(config).float())
    with quiet():  # It would list the classifier's weights, which a backbone has no use for.
        model, found = kind.from_pretrained(
            weights[0].parent,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            output_loading_info=True,
        )
    pooled = Pooled(model)
    if missing := sorted(set(found["missing_keys"]) & model.state_dict().keys()):
        raise RuntimeError(f"{missing[0]} is missing")
    return pooled


def _side(size: int | dict[str, int] | None) -> int | None:
    return size.get("shortest_edge") or size.get("height") if isinstance(size, dict) else size


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' warnings and progress bars during the block."""
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
