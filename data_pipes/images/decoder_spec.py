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
    """Turns encoded images into a batch on the training device. `build_decoder` makes one."""

    def __call__(self, images: Sequence[np.ndarray], views: Views) -> "torch.Tensor":
        """Decode B JPEGs, each a uint8 array of its bytes, and apply their views.

        Returns uint8 [B, 3, S, S] in channels-last memory. Several threads may call it at once.
        """


@dataclass(frozen=True)
class DecoderSpec:
    """Which decoder to build, and where. `image_size` is the side S of its square outputs."""

    name: DecoderName
    image_size: int
    device: "torch.device"
    threads: int
