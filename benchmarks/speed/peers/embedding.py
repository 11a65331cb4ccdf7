"""The usual ways from image files to features, each set up as its own docs advise.

All run the same transformers model: in float32 on a CPU, and under bfloat16 autocast on a GPU.
"""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from weakshot.core.models.backbones.transformers_models import quiet

BATCH = {"cpu": 8, "cuda": 256}
"""A CPU's is small so that its activations stay in the cache. Other sizes were not timed."""


class Preprocess:
    """The model's own image processor, for one file."""

    def __init__(self, backbone: str, *, normalise: bool = True) -> None:
        self.processor = transformers.AutoImageProcessor.from_pretrained(backbone)
        self._options = {"do_rescale": normalise, "do_normalize": normalise}

    def __call__(self, file: Path) -> Tensor:
        return self.of(Image.open(file).convert("RGB"))

    def of(self, image: Any) -> Tensor:
        return self.processor(image, return_tensors="pt", **self._options)["pixel_values"][0]


class Model:
    """Maps normalised pixels [B, 3, S, S] to pooled features."""

    def __init__(self, backbone: str, device: torch.device) -> None:
        with quiet():
            self._model = transformers.AutoModel.from_pretrained(backbone).to(device).eval()
        self._device = device

    def __call__(self, pixels: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=self._device.type == "cuda"):
            return self._model(pixels.to(self._device, non_blocking=True)).pooler_output


@torch.inference_mode()
def embed_all(network: Callable[[Tensor], Tensor], batches: Iterable[Tensor]) -> np.ndarray:
    """Return the float32 features [N, D] of all batches."""
    return torch.cat([network(batch) for batch in batches]).float().cpu().numpy()


class _Files(torch.utils.data.Dataset):
    def __init__(self, files: Sequence[Path], preprocess: Preprocess) -> None:
        self._files, self._preprocess = files, preprocess

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> Tensor:
        return self._preprocess(self._files[index])


def data_loader(files: Sequence[Path], preprocess: Preprocess, device: torch.device) -> DataLoader:
    """A lasting process for each core."""
    return DataLoader(
        _Files(files, preprocess),
        BATCH[device.type],
        num_workers=torch.get_num_threads(),
        persistent_workers=True,
        pin_memory=device.type == "cuda",
    )


def spdl(files: Sequence[Path], preprocess: Preprocess, device: torch.device) -> Iterable[Tensor]:
    """A pipeline with a thread for each core."""
    from spdl.pipeline import PipelineBuilder

    threads = torch.get_num_threads()
    stages = PipelineBuilder().add_source(files)
    stages = stages.pipe(preprocess, concurrency=threads, output_order="input")
    stages = stages.aggregate(BATCH[device.type]).pipe(torch.stack).add_sink(3)
    pipeline = stages.build(num_threads=threads)
    with pipeline.auto_stop():
        yield from pipeline.get_iterator()


def dali(files: Sequence[Path], preprocess: Preprocess, device: torch.device) -> Iterable[Tensor]:
    """DALI's own reader, decoder, resize and normalisation."""
    from nvidia.dali import Pipeline, fn, types

    settings, size, on_gpu = preprocess.processor, BATCH[device.type], device.type == "cuda"
    pipeline = Pipeline(
        size, torch.get_num_threads(), device_id=device.index if on_gpu else None, exec_dynamic=True
    )
    with pipeline:
        encoded, _ = fn.readers.file(files=[*map(str, files)])
        images = fn.decoders.image(encoded, device="mixed" if on_gpu else "cpu")
        images = fn.resize(
            images, resize_shorter=settings.size["shortest_edge"], interp_type=types.INTERP_CUBIC
        )
        crop = [settings.crop_size["height"]] * 2
        mean, std = ([255 * v for v in each] for each in (settings.image_mean, settings.image_std))
        pipeline.set_outputs(fn.crop_mirror_normalize(images, crop=crop, mean=mean, std=std))
    for first in range(0, len(files), size):
        yield torch.from_dlpack(pipeline.run()[0].as_tensor())[: len(files) - first]


def is_on_ray() -> bool:
    """Whether this process belongs to a cluster, where it holds the device that Ray Data needs."""
    import ray

    return ray.is_initialized()


class _RayEmbedder:
    def __init__(self, backbone: str, device: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._preprocess, self._model = Preprocess(backbone), Model(backbone, torch.device(device))

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        began = time.time()
        pixels = torch.stack([self._preprocess.of(image.copy()) for image in batch["image"]])
        features = embed_all(self._model, [pixels])
        times = np.tile([began, time.time()], (len(features), 1))
        return {"features": features, "times": times}


def ray_data(
    files: Sequence[Path], backbone: str, device: torch.device
) -> tuple[np.ndarray, float]:
    """Return the features in any order, and the seconds from the first batch to the last.

    Starting Ray, loading the model and reading the files are not counted.
    """
    import ray.data

    from weakshot.distributed.cluster.connect import connect

    on_gpu, threads = device.type == "cuda", torch.get_num_threads()
    with connect(1, None, on_gpu):
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        ray.data.DataContext.get_current().enable_progress_bars = False
        images = ray.data.read_images([*map(str, files)], mode="RGB").materialize()
        rows = images.map_batches(
            _RayEmbedder,
            fn_constructor_args=(backbone, device.type, threads),
            compute=ray.data.ActorPoolStrategy(size=1),
            batch_size=BATCH[device.type],
            num_cpus=1,
            num_gpus=int(on_gpu),
        ).take_batch(len(files))
    return rows["features"], float(np.ptp(rows["times"]))
