"""The backbone as a module: uint8 pixels in, pooled float32 features out."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from weakshot.core.errors import UsageError
from weakshot.core.models.backbones.folding import fold_norms
from weakshot.core.models.backbones.spec import BackboneSource, BackboneSpec


class Backbone(nn.Module):
    """A feature extractor that normalises its own input and runs under its own autocast.

    Without `net`, it builds the architecture with random weights, ready for `load_state_dict`.
    """

    mean: Tensor
    inverse_std: Tensor

    def __init__(self, spec: BackboneSpec, net: nn.Module | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.net = net or _create(spec, ())
        self.autocast = False
        self.batch_statistics = False
        self.micro_batch: int | None = None
        """The most images whose activations fit the device in training, if that is known."""
        mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in (spec.mean, spec.std))
        self.register_buffer("mean", mean, persistent=False)
        self.register_buffer("inverse_std", 1 / std, persistent=False)
        self.eval()

    def train(self, mode: bool = True) -> "Backbone":
        """Set the mode, but leave the inner network in evaluation mode unless `batch_statistics`.

        An image's feature then does not depend on the rest of its batch.
        """
        super().train(mode)
        self.net.train(mode and self.batch_statistics)
        return self

    def fold_norms(self) -> int:
        """Fold frozen BatchNorms into their convolutions, and return how many were folded."""
        side = self.spec.image_size
        example = self.mean.new_zeros(1, 3, side, side)
        return 0 if self.batch_statistics else fold_norms(self.net, example)

    def forward(self, images: Tensor) -> Tensor:
        """Map images [B, 3, S, S] with values from 0 to 255 to pooled features [B, D]."""
        pixels = (images.contiguous(memory_format=torch.channels_last) - self.mean).mul_(
            self.inverse_std
        )
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.autocast):
            return self.net(pixels).to(self.mean.dtype)


def build_backbone(source: BackboneSource) -> Backbone:
    """Build a backbone with its weights, and run one image through it to fill in `spec.width`.

    Raises `UsageError` if the weights or the image size do not fit the architecture.
    """
    spec, weights = source.spec, source.weights
    try:
        net = _create(spec, weights)
    except (RuntimeError, SafetensorError) as error:
        cause = str(error).splitlines()[0]
        where = weights[0] if len(weights) == 1 else weights[0].parent if weights else "The config"
        raise UsageError(f"{where} does not hold {spec.architecture} weights: {cause}") from error
    except AssertionError as error:
        raise _wrong_size(spec, error) from error
    try:
        with torch.no_grad():
            feature = Backbone(spec, net)(torch.zeros(1, 3, spec.image_size, spec.image_size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise _wrong_size(spec, error) from error
    return Backbone(replace(spec, width=feature.shape[1]), net)


def _create(spec: BackboneSpec, weights: Sequence[Path]) -> nn.Module:
    # Both libraries are slow to import, so only the one that is needed is loaded.
    library = {"timm": "timm_models", "transformers": "transformers_models"}[spec.library]
    return import_module(f"{__package__}.{library}").create(spec, weights)


def _wrong_size(spec: BackboneSpec, error: Exception) -> UsageError:
    return UsageError(
        f"{spec.architecture} cannot take {spec.image_size} px images ({error}). "
        "Choose another --image-size."
    )
