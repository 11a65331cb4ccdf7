"""Decoding each view's box with DALI. On a GPU, it does the rest of the view too."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types

from weakshot.data_pipes.images.decoder_spec import FILL, DecoderSpec
from weakshot.data_pipes.images.render import CpuRenderer
from weakshot.data_pipes.images.views import Views


def define(spec: DecoderSpec, batch_size: int, *, renders: bool, warps: bool) -> Pipeline:
    """Define the DALI pipeline, without building it.

    It is fed through `external_source`, so that our sampler decides every batch.

    Args:
        spec: The device, the threads and the output size.
        batch_size: The largest batch that will be fed.
        renders: Whether DALI also resizes the crops. Otherwise it only decodes them.
        warps: Whether, when it renders, it also rotates and mirrors.
    """
    on_gpu = spec.device.type == "cuda"
    pipeline = Pipeline(
        batch_size,
        spec.threads,
        device_id=spec.device.index if on_gpu else None,
        prefetch_queue_depth=1,  # The loader's thread already runs ahead.
        exec_dynamic=True,
    )
    with pipeline:
        images = fn.decoders.image_slice(
            fn.external_source(name="jpegs", dtype=types.UINT8, ndim=1),
            start=fn.external_source(name="corners", dtype=types.INT32, ndim=1),
            shape=fn.external_source(name="shapes", dtype=types.INT32, ndim=1),
            axes=[0, 1],
            device="mixed" if on_gpu else "cpu",
            output_type=types.RGB,
            adjust_orientation=False,
        )
        if renders:
            images = fn.resize(
                images,
                size=[spec.image_size] * 2,
                mag_filter=types.INTERP_CUBIC,
                min_filter=types.INTERP_LINEAR,
            )
        if renders and warps:
            matrices = fn.external_source(name="matrices", dtype=types.FLOAT, ndim=2)
            images = fn.warp_affine(images, matrix=matrices, fill_value=FILL)
        pipeline.set_outputs(images)
    return pipeline


class DaliDecoder:
    """A `Decoder` on DALI. Unless it `renders`, a `CpuRenderer` finishes the decoded crops."""

    def __init__(self, spec: DecoderSpec, batch_size: int, warps: bool, renders: bool) -> None:
        self._spec, self._warps = spec, warps and renders
        self._render = None if renders else CpuRenderer(spec, warps)
        self._pipeline = define(spec, batch_size, renders=renders, warps=warps)
        self._pipeline.build()
        self._lock = threading.Lock()

    def __call__(self, images: Sequence[np.ndarray], views: Views) -> torch.Tensor:
        boxes = views.boxes.astype(np.int32)
        inputs = {
            "jpegs": list(images),
            "corners": boxes[:, :2].copy(),
            "shapes": boxes[:, 2:].copy(),
        }
        if self._warps:
            linear = views.matrices()
            # DALI measures from the corner, so this shift keeps the image's centre fixed.
            shift = (1 - linear.sum(2, keepdims=True)) * np.float32(self._spec.image_size / 2)
            inputs["matrices"] = np.concatenate([linear, shift], axis=2)
        with self._lock:
            for name, values in inputs.items():
                self._pipeline.feed_input(name, values)
            (batch,) = self._pipeline.run()
        if self._render:
            return self._render(lambda at: torch.from_dlpack(batch[at]), views)
        # The dynamic executor hands over its buffers, so no copy is needed.
        return torch.from_dlpack(batch.as_tensor()).permute(0, 3, 1, 2)
