"""Choosing a decoder: JPEG bytes and views in, a uint8 batch on the training device out."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

from weakshot.data_pipes.views import Views

if TYPE_CHECKING:
    import torch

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

    def build(self, batch_size: int, *, warps: bool) -> Decoder:
        """`warps` says whether views may rotate or flip."""
        if self.name == "dali":
            from weakshot.data_pipes.decode_dali import DaliDecoder

            return DaliDecoder(self, batch_size, warps, renders=self.device.type == "cuda")
        from weakshot.data_pipes.decode_torchvision import TorchvisionDecoder

        return TorchvisionDecoder(self, warps)


def installed(module: str) -> bool:
    """Whether a module could be imported, without paying for the import."""
    try:
        return find_spec(module) is not None
    except ImportError:  # Its parent package is missing.
        return False


def best_decoder() -> DecoderName:
    return "dali" if installed("nvidia.dali") else "torchvision"
