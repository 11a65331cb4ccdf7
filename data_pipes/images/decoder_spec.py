"""What every decoder does: JPEG bytes and views in, a uint8 batch on the training device out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch

from weakshot.data_pipes.images.views import Views

DecoderName = Literal["dali", "torchvision"]
FILL = 114
"""The grey of the corners that rotation uncovers, near most backbones' mean."""


class Decoder(Protocol):
    def __call__(self, images: Sequence[np.ndarray], views: Views) -> "torch.Tensor":
        """[B, 3, S, S] in uint8, channels last. Threads may call it at once."""


@dataclass(frozen=True)
class DecoderSpec:
    name: DecoderName
    image_size: int
    device: "torch.device"
    threads: int
