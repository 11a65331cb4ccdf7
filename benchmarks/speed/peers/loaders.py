"""The usual PyTorch loader: Pillow and torchvision's transforms, in a lasting process per core.

It does less than ours: it rotates by nearest neighbours, which is torchvision's default.
"""

import io
import multiprocessing
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from weakshot.data_pipes.images.decoder_spec import FILL
from weakshot.data_pipes.settings import AugmentSettings

Epoch = Callable[[], int]
"""Loads one epoch onto the device, and returns the number of images."""


def from_shards(tars: Sequence[str], side: int, batch_size: int, device: torch.device) -> Epoch:
    """Return an epoch of augmented batches that webdataset reads from tars."""
    import webdataset

    samples = webdataset.WebDataset(list(tars), shardshuffle=False, empty_check=False)
    views = samples.shuffle(256).to_tuple("jpg", "cls").map_tuple(_Augment(side), int)
    return _epoch(views.batched(batch_size), device, batch_size=None)


def from_files(files: Sequence[Path], side: int, batch_size: int, device: torch.device) -> Epoch:
    """Return an epoch of augmented batches from files in folders named by class number."""
    return _epoch(_Files(files, _Augment(side)), device, batch_size=batch_size, shuffle=True)


def workers_memory() -> int:
    """Return the bytes that the loader's workers do not share with this process."""
    children = multiprocessing.active_children() if sys.platform == "linux" else []
    reports = (Path(f"/proc/{child.pid}/smaps_rollup").read_text() for child in children)
    return sum(int(re.findall(r"Private_Dirty: +(\d+)", report)[0]) << 10 for report in reports)


class _Augment:
    def __init__(self, side: int) -> None:
        settings = AugmentSettings()
        # Rotating after the resize touches fewer pixels. On Pillow's images, v2 is no faster.
        steps = [
            transforms.RandomResizedCrop(side, (settings.min_scale, 1)),
            transforms.RandomRotation(settings.rotation, fill=FILL),
            transforms.RandomHorizontalFlip(),
            transforms.PILToTensor(),
        ]
        self._transform, self._min_side = transforms.Compose(steps), round(side * 2**0.5)

    def __call__(self, data: bytes) -> Tensor:
        image = Image.open(io.BytesIO(data))
        image.draft("RGB", (self._min_side, self._min_side))
        return self._transform(image if image.mode == "RGB" else image.convert("RGB"))


class _Files(Dataset):
    def __init__(self, files: Sequence[Path], augment: _Augment) -> None:
        self._files, self._augment = files, augment

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        file = self._files[index]
        return self._augment(file.read_bytes()), int(file.parent.name)


def _epoch(dataset: Dataset, device: torch.device, **options: Any) -> Epoch:
    loader = DataLoader(
        dataset,
        num_workers=torch.get_num_threads(),
        persistent_workers=True,
        pin_memory=device.type == "cuda",
        **options,
    )
    send = partial(Tensor.to, device=device, non_blocking=True)
    return lambda: sum(len(send(images)) for images, _ in loader)
