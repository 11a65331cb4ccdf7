"""Where work runs: finding a worker's device, and setting a network up there."""

import logging
import os
import platform
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from weakshot.core.models.backbones import Backbone
from weakshot.core.models.backbones.tiny_maps import pad_tiny_maps
from weakshot.core.models.simnet import Discriminator, SimNetHead
from weakshot.core.progress import Listener, ignore
from weakshot.core.world import World
from weakshot.data_pipes.images.decoder_spec import DecoderSpec
from weakshot.data_pipes.images.decoders import best_decoder
from weakshot.data_pipes.threads import available_cores
from weakshot.distributed.settings import EngineSettings

logger = logging.getLogger(__name__)
MICRO_BATCH, MICRO_BATCH_BYTES = 64, 9 << 30
"""So many images of 224 px leave a ViT-B's activations within that much memory."""


@dataclass(frozen=True)
class WorkerContext:
    """What a piece of work is given by the worker that runs it: its rank, device and listener."""

    world: World = field(default_factory=World)
    report: Listener = ignore
    deepspeed: bool = False
    """Whether this is a Ray Train worker, whose optimisers DeepSpeed runs."""
    cores: int | None = None
    """Its share of a node's cores. None stands for all that this process may use."""

    def decoder(self, settings: EngineSettings, image_size: int) -> DecoderSpec:
        """Describe an image decoder for this worker's device and threads."""
        name = best_decoder() if settings.decoder == "auto" else settings.decoder
        return DecoderSpec(name, image_size, self.world.device, torch.get_num_threads())


class UnusableGpu(OSError):
    """Ray gave a worker a GPU on which torch cannot run."""

    pass


def leased_device(gpu: bool, index: int = 0) -> torch.device:
    """Return the device of a process on a cluster: the GPU that Ray gave it, or the CPU.

    The GPU, at `index` among the visible ones, is tested and made the current device.
    """
    if not gpu:
        return torch.device("cpu")
    device = torch.device("cuda", index)
    try:
        torch.cuda.init()
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()  # This torch may have no kernels for that GPU.
    except (RuntimeError, AssertionError) as error:  # A torch without CUDA asserts.
        raise UnusableGpu(
            f"A worker on {socket.gethostname()} was given a GPU that torch {torch.__version__} "
            f"cannot use: {str(error).strip().splitlines()[0]} `weakshot doctor --address` checks "
            "every node's driver"
        ) from None
    return device


def has_unusable_gpu() -> bool:
    """Whether torch cannot use this host's GPU: the driver is too old, or not on the path."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    present = torch.cuda.device_count() or any(Path("/dev").glob("nvidia[0-9]*"))
    return bool(present) and not (hidden or torch.cuda.is_available())


@contextmanager
def within_cpu_quota() -> Iterator[None]:
    """Cap torch's threads at the available cores for the block.

    This is for a program that imported torch before `limit_thread_pools` could size its pool.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, available_cores()))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def local_device() -> torch.device:
    """Return this host's current GPU if it has one, and otherwise the CPU.

    Use it only outside a cluster. Within one, a GPU belongs to the process that has leased it.
    """
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def local_gpus() -> int:
    """Count the GPUs that torch can use.

    `device_count` alone would include those whose driver is too old.
    """
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


class GpuMemoryFull(OSError):
    """A worker ran out of GPU memory."""


def describe_hardware(_: None, worker: "WorkerContext") -> str:
    """Name a worker's GPU, or its CPU and cores. It is made for `Workers.map`."""
    if worker.world.device.type == "cuda":
        return torch.cuda.get_device_name(worker.world.device)
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{name}, {torch.get_num_threads()} threads"


def best_precision(device: torch.device) -> Literal["float32", "bfloat16"]:
    """bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if native else "float32"


def fit_to_device(settings: EngineSettings, device: torch.device) -> EngineSettings:
    """Resolve the precision and `int8` for a device of this host."""
    int8, precision = settings.int8, settings.precision
    if int8 is None:  # With AMX, bfloat16 is fast already, and int8 has not been timed against it.
        int8 = precision == "auto" and not torch.cpu._is_amx_tile_supported()
    is_x86 = device.type == "cpu" and torch.cpu._is_avx2_supported()
    return replace(
        settings,
        precision=best_precision(device) if precision == "auto" else precision,
        int8=int8 and is_x86 and torch.backends.mkldnn.is_available(),
    )


def micro_batch(device: torch.device) -> int:
    """Return how many images the device can train on at once, as a power of two."""
    if device.type != "cuda":
        return MICRO_BATCH
    multiple = max(1, torch.cuda.get_device_properties(device).total_memory // MICRO_BATCH_BYTES)
    return MICRO_BATCH << (multiple.bit_length() - 1)


def compiles_on_gpu(device: torch.device) -> bool:
    """Whether it is a GPU on which torch.compile works. That needs Triton and a C compiler."""
    if device.type != "cuda":
        return False
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except RuntimeError as error:
        logger.warning(f"torch.compile does not work here: {str(error).splitlines()[0]}")
        return False
    return True


def prepare(module: nn.Module, world: World, settings: EngineSettings) -> None:
    """Move a module to the device, and set up its backbones and SimNet for speed."""
    on_gpu = world.device.type == "cuda"
    precision = best_precision(world.device) if settings.precision == "auto" else settings.precision
    for backbone in [child for child in module.modules() if isinstance(child, Backbone)]:
        backbone.autocast = precision == "bfloat16"
        if not backbone.batch_statistics:  # Smaller groups would have other statistics.
            backbone.micro_batch = settings.micro_batch or micro_batch(world.device)
        backbone.fold_norms()
        if backbone.autocast and not on_gpu:
            pad_tiny_maps(backbone)
        if backbone.batch_statistics and on_gpu and world.size > 1:
            from timm.layers import convert_sync_batchnorm  # Seconds that only backbones need.

            backbone.net = convert_sync_batchnorm(backbone.net)
        if settings.compile:
            backbone.compile(dynamic=False)
    for child in module.modules():
        if isinstance(child, SimNetHead | Discriminator):
            child.in_bfloat16 = on_gpu and precision == "bfloat16"
    module.to(world.device)
    if on_gpu:
        torch.backends.cudnn.benchmark = True


def to_channels_last(module: nn.Module) -> None:
    """Convert the module's convolution weights to channels-last, in place."""
    nn.utils.convert_conv2d_weight_memory_format(module, torch.channels_last)
