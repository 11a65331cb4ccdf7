"""Settings of how work is carried out.

Their docstrings make docs/reference/settings.md.
"""

from dataclasses import dataclass
from math import inf
from typing import Literal

from weakshot.core.errors import check_range


@dataclass(frozen=True)
class EngineSettings:
    """How the work is carried out."""

    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """`bfloat16` where the CPU or GPU has it, else `float32`. It applies to the backbones and, on a
    GPU, to the matrix products of SimNet in training. Losses and weights are always float32."""
    int8: bool | None = None
    """Embed with DINOv2 and SigLIP in 8-bit integers, if the device is an x86 CPU. By default that
    is done if `precision` is `auto` and the CPU lacks AMX."""
    decoder: Literal["auto", "dali", "torchvision"] = "auto"
    """`dali` if it is installed, else `torchvision`. On a CPU either one only decodes, and both
    share one resize and rotation."""
    zero: int | None = None
    """DeepSpeed's ZeRO stage, 0 to 2. By default it is 1 on GPUs, and 0 on CPUs, where nothing
    overlaps ZeRO's second exchange."""
    compile: bool | None = None
    """Pass the backbones through `torch.compile`. By default that is done on a GPU, for a run of a
    million images or more."""
    micro_batch: int | None = None
    """The most images that a worker takes through the classifier's backbone at once. A larger share
    of a batch goes in turns, with the same gradient. By default it is 64, or on a GPU about 64 for
    each 9 GiB."""
    checkpoint_seconds: float = 60.0
    """The time between checkpoints."""
    retries: int = 10
    """How often one stage, or one trial, goes on after losing a worker."""

    def __post_init__(self) -> None:
        check_range(self, 0, 2, "zero")
        check_range(self, 0, inf, "checkpoint_seconds", "retries")
        check_range(self, 1, inf, "micro_batch")
