"""The most multiply-adds a second that this machine gives. Each is the best of several tries."""

from collections.abc import Callable

import numpy as np
import torch
from numba import njit, prange

from weakshot.benchmarks.harness.timing import Bench
from weakshot.core.ops.simd import LANES, add_scaled, load, match_threads, store

FLOAT32 = "multiply-adds at the measured float32 rate"
MIXED = "multiply-adds at the measured float32 and bfloat16 rates"
BFLOAT16 = "multiply-adds at the measured bfloat16 rate"
_WIDTH = 4 * LANES  # Three of these are enough registers to hide the latency on two ports.
_TRIES = 3


def min_seconds(bench: Bench, float32: float = 0, bfloat16: float = 0) -> float:
    """Return the least time in which the device could do these numbers of multiply-adds."""
    seconds = float32 / _float32_rate(bench) if float32 else 0
    return seconds + (bfloat16 / _bfloat16_rate(bench) if bfloat16 else 0)


def _float32_rate(bench: Bench) -> float:
    """With all operands in registers."""
    steps = bench.size(1 << 8, 1 << 22, 1 << 14)
    if bench.on_gpu:
        from weakshot.benchmarks.harness.ceiling_cuda import BLOCK, spin

        values = torch.zeros(4096 * BLOCK, device=bench.device)
        return values.numel() * steps / _best(bench, lambda: spin[(4096,)](values, steps, BLOCK))
    zeros = np.zeros((match_threads(), 3 * _WIDTH), np.float32)
    return zeros.size * steps / _best(bench, lambda: _spin(zeros, steps))


def _bfloat16_rate(bench: Bench) -> float:
    """The better of a large matrix product and a large convolution."""
    side = bench.size(64, 2048, 8192)
    a, b = torch.randn(2, side, side, dtype=torch.bfloat16, device=bench.device)
    channels = side // 8
    x, weight = (
        torch.randn(shape, dtype=a.dtype, device=a.device).to(memory_format=torch.channels_last)
        for shape in ((8, channels, 66, 66), (channels, channels, 3, 3))
    )
    convolution = 8 * 64**2 * weight.numel() / _best(bench, lambda: torch.conv2d(x, weight))
    return max(side**3 / _best(bench, lambda: a @ b.T), convolution)


def _best(bench: Bench, call: Callable[[], object]) -> float:
    return min(bench.seconds(call) for _ in range(_TRIES))


@njit(parallel=True, nogil=True, cache=True)
def _spin(values: np.ndarray, steps: int) -> None:
    for row in prange(len(values)):
        _spin_row(values[row], steps)


@njit(cache=True)
def _spin_row(row: np.ndarray, steps: int) -> None:
    x, y, z = load(row, 0, _WIDTH), load(row, _WIDTH, _WIDTH), load(row, 2 * _WIDTH, _WIDTH)
    for _ in range(steps):
        x, y, z = add_scaled(x, row, 0, x), add_scaled(y, row, 0, y), add_scaled(z, row, 0, z)
    for number, total in enumerate((x, y, z)):
        store(row, number * _WIDTH, total)
