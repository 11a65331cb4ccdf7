"""Stand-ins, under simulated CUDA, for the calls that only a GPU can serve.

Everything around those calls is the product's own: padding, splitting, cropping and resizing.
"""

import importlib.util
from dataclasses import replace
from functools import cache

import torch
from pytest import MonkeyPatch  # noqa: PT013

from weakshot.data_pipes.images.decoders import installed


@cache
def interpreted_kernels():
    """A fresh copy, since Triton picks the interpreter when a kernel is defined."""
    spec = importlib.util.find_spec("weakshot.core.ops.pairwise.cuda")
    with MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    for kernel in (module.max_kernel, module.mask_kernel):
        kernel.configs = kernel.configs[-1:]  # Choosing among them would need a driver.
    return module


def _max_part(a_t, b_t, w, span):
    from weakshot.core.ops.pairwise import cpu

    return cpu.max_sums(a_t[span].T, -b_t[span].T, w[span])


def _mask_part(mine, other, g_t, span):
    from weakshot.core.ops.pairwise import cpu

    return cpu.mask_sums(mine, other[span], g_t[span].T)[0]


class _Kernel:
    """Takes a Triton kernel's launch. The CPU kernels fill its output, unless it is interpreted."""

    def __init__(self, name, part, simulation):
        self._name, self._part, self._simulation = name, part, simulation

    def __getitem__(self, grid):
        def launch(*arguments):
            *inputs, out, rows, _, _, span, _ = arguments
            assert all(tensor.is_cuda and tensor.is_contiguous() for tensor in (*inputs, out))
            with self._simulation.suspended(), MonkeyPatch.context() as patch:
                if self._simulation.interpret:
                    patch.setenv("TRITON_INTERPRET", "1")
                    getattr(interpreted_kernels(), self._name)[grid](*arguments)
                    return
                for number, part in enumerate(out.split(rows)):
                    part += self._part(*inputs, slice(number * span, (number + 1) * span))

        return launch


def patch_kernels(patch, simulation):
    if installed("triton"):
        from weakshot.core.ops.pairwise import cuda

        for name, part in (("max_kernel", _max_part), ("mask_kernel", _mask_part)):
            patch.setattr(cuda, name, _Kernel(name, part, simulation))


def patch_decoders(patch, simulation):
    from weakshot.data_pipes.images import decode_torchvision

    gpu, decode_jpeg = torch.device("cuda", 0), decode_torchvision.decode_jpeg

    def with_nvjpeg(encoded, mode, device=None):
        if device is None:
            return decode_jpeg(encoded, mode)
        assert not any(tensor.is_cuda for tensor in encoded)
        return [simulation.put_on(image, gpu) for image in decode_jpeg(encoded, mode)]

    patch.setattr(decode_torchvision, "decode_jpeg", with_nvjpeg)
    if not installed("nvidia.dali"):
        return
    from weakshot.data_pipes.images import decode_dali

    define, decode = decode_dali.define, decode_dali.DaliDecoder.__call__

    def on_the_cpu(spec, *args, **kwargs):
        """The GPU's graph, with its resize and its warp, on DALI's CPU operators."""
        return define(replace(spec, device=torch.device("cpu")), *args, **kwargs)

    def decode_to_device(decoder, images, views):
        return simulation.put_on(decode(decoder, images, views), decoder._spec.device)

    patch.setattr(decode_dali, "define", on_the_cpu)
    patch.setattr(decode_dali.DaliDecoder, "__call__", decode_to_device)
