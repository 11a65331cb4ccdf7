"""Decoding and augmenting with torchvision: nvJPEG on a GPU, libjpeg-turbo on a CPU."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate, pad
from torchvision.io import ImageReadMode, decode_jpeg

from weakshot.data_pipes.decoders import FILL, DecoderSpec
from weakshot.data_pipes.views import Views


class TorchvisionDecoder:
    def __init__(self, spec: DecoderSpec, warps: bool) -> None:
        self._spec, self._warps = spec, warps
        self._pool = ThreadPoolExecutor(spec.threads, thread_name_prefix="weakshot-decode")

    def __call__(self, images: Sequence[np.ndarray], views: Views) -> Tensor:
        encoded, boxes = [torch.from_numpy(image) for image in images], views.boxes.tolist()
        if self._spec.device.type == "cuda":
            decoded = decode_jpeg(encoded, ImageReadMode.RGB, device=self._spec.device)
            crops = [self._crop(image, box) for image, box in zip(decoded, boxes, strict=True)]
        else:
            crops = list(self._pool.map(self._decode_and_crop, encoded, boxes))
        batch = torch.stack(crops).permute(0, 3, 1, 2)
        return _warp(batch, views) if self._warps else batch

    def _decode_and_crop(self, encoded: Tensor, box: list[int]) -> Tensor:
        return self._crop(decode_jpeg(encoded, ImageReadMode.RGB), box)

    def _crop(self, image: Tensor, box: list[int]) -> Tensor:
        """[3, H, W] -> [S, S, 3]."""
        top, left, height, width = box
        crop = image[None, :, top : top + height, left : left + width]
        side = self._spec.image_size
        if crop.is_cuda:  # Only the CPU resizes uint8.
            crop = crop.float()
        if (height < side) != (width < side):  # Each axis has its own filter.
            crop = _resize(crop, (min(height, side), min(width, side)), "bilinear")
        crop = _resize(crop, (side, side), "bicubic" if min(height, width) < side else "bilinear")
        return (crop.round_().clamp_(0, 255).byte() if crop.is_cuda else crop)[0].permute(1, 2, 0)


def _resize(images: Tensor, size: tuple[int, int], mode: str) -> Tensor:
    return interpolate(images, size, mode=mode, antialias=True)


def _warp(batch: Tensor, views: Views) -> Tensor:
    matrices = pad(torch.from_numpy(views.matrices()), (0, 1)).to(batch.device, non_blocking=True)
    grid = affine_grid(matrices, list(batch.shape), align_corners=False)
    warped = grid_sample(batch.float().sub_(FILL), grid, align_corners=False)
    return warped.add_(FILL).round_().to(torch.uint8, memory_format=torch.channels_last)
