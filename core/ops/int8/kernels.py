"""The passes between a transformer's integer products. Each reads and writes a row once.

A row is quantised by itself, so an image's result does not depend on the rest of its batch. All
arrays are contiguous, and no kernel starts threads.
"""

import math

import numpy as np
from numba import njit
from numpy.polynomial import Chebyshev, Polynomial

MIXING_PASSES = 6
"""Each pass halves the energy that one channel holds. A few channels of SigLIP's MLPs are so much
larger than the rest that, unmixed, rounding changes a layer's output by a quarter."""
LEVELS = np.float32(127)
_GELU_RANGE, _GELU_DEGREE = 4.0, 17
"""Beyond ±4 the normal distribution is 0 or 1 within 4e-5, and this degree fits about as well."""
_kernel = njit(nogil=True, cache=True, fastmath=True, error_model="numpy")


def _normal_cdf_terms() -> tuple[np.float32, ...]:
    """Return the odd coefficients of Φ(4t) - 1/2 for |t| <= 1, highest first."""
    erf = np.vectorize(math.erf)
    fit = Chebyshev.interpolate(lambda t: erf(_GELU_RANGE * t / math.sqrt(2)), _GELU_DEGREE)
    # Scaled to end at exactly 0 and 1, or a large negative input would leak through.
    odd, end = fit.convert(kind=Polynomial).coef[::-2].tolist(), float(fit(1))
    return tuple(np.float32(term / end / 2) for term in odd)


_TERMS = _normal_cdf_terms()


@_kernel
def _mix_once(source: np.ndarray, target: np.ndarray) -> None:
    half = len(source) // 2
    low, high = source[:half], source[half:]
    for i in range(half):
        target[2 * i], target[2 * i + 1] = low[i] + high[i], low[i] - high[i]


@_kernel
def _mix(row: np.ndarray, spare: np.ndarray) -> None:
    """Apply passes of a Walsh-Hadamard transform in place. Each is √2 times a rotation."""
    for _ in range(MIXING_PASSES // 2):
        _mix_once(row, spare)
        _mix_once(spare, row)


@_kernel
def mix_rows(x: np.ndarray) -> None:
    """Mix the channels of each row of x [M, K] in place, as quantising does."""
    spare = np.empty(x.shape[1], np.float32)
    for i in range(len(x)):
        _mix(x[i], spare)


@_kernel
def _round(row: np.ndarray, spare: np.ndarray, zero: int, out: np.ndarray) -> np.float32:
    """Mix `row`, write it to `out` as `zero` ± LEVELS, and return the size of a level."""
    _mix(row, spare)
    # Without their sign, floats sort as their bits do, and an integer maximum vectorises.
    bits, largest = row.view(np.int32), np.int32(0)
    for j in range(len(row)):
        largest = max(largest, np.int32(bits[j] & np.int32(0x7FFFFFFF)))
    spare.view(np.int32)[0] = largest
    step = spare[0] / LEVELS
    inverse = np.float32(1) / step if step > 0 else np.float32(0)
    for j in range(len(row)):
        out[j] = np.int32(np.rint(row[j] * inverse)) + np.int32(zero)
    return step


@_kernel
def quantise(x: np.ndarray, zero: int, out: np.ndarray, steps: np.ndarray) -> None:
    """Quantise x [M, K], which is overwritten, into `out` [M, K] and `steps` [M]."""
    spare = np.empty(x.shape[1], np.float32)
    for i in range(len(x)):
        steps[i] = _round(x[i], spare, zero, out[i])


@_kernel
def norm_and_quantise(
    x: np.ndarray,
    gain: np.ndarray,
    shift: np.ndarray,
    epsilon: float,
    zero: int,
    out: np.ndarray,
    steps: np.ndarray,
) -> None:
    """Quantise the LayerNorm of x [M, K]."""
    width = x.shape[1]
    row, spare = np.empty(width, np.float32), np.empty(width, np.float32)
    for i in range(len(x)):
        values, total, squares = x[i], np.float32(0), np.float32(0)
        for j in range(width):
            total += values[j]
        mean = total / np.float32(width)
        for j in range(width):
            squares += (values[j] - mean) * (values[j] - mean)
        inverse = np.float32(1 / math.sqrt(squares / width + epsilon))
        for j in range(width):
            row[j] = (values[j] - mean) * inverse * gain[j] + shift[j]
        steps[i] = _round(row, spare, zero, out[i])


@_kernel
def gelu_and_quantise(
    sums: np.ndarray,
    row_steps: np.ndarray,
    column_steps: np.ndarray,
    bias: np.ndarray,
    zero: int,
    out: np.ndarray,
    steps: np.ndarray,
) -> None:
    """Quantise the GELU of what `rescale` would write."""
    width, one = sums.shape[1], np.float32(1)
    row, spare = np.empty(width, np.float32), np.empty(width, np.float32)
    for i in range(len(sums)):
        values, step = sums[i], row_steps[i]
        for j in range(width):
            x = np.float32(values[j]) * step * column_steps[j] + bias[j]
            t = min(max(x * np.float32(1 / _GELU_RANGE), -one), one)
            series = np.float32(0)
            for term in _TERMS:
                series = series * (t * t) + term
            row[j] = x * (np.float32(0.5) + t * series)
        steps[i] = _round(row, spare, zero, out[i])


@_kernel
def rescale(
    sums: np.ndarray,
    row_steps: np.ndarray,
    column_steps: np.ndarray,
    bias: np.ndarray,
    add: bool,
    out: np.ndarray,
) -> None:
    """Turn integer products [M, N] into floats, and write or `add` them to `out`."""
    for i in range(len(sums)):
        values, step, target = sums[i], row_steps[i], out[i]
        for j in range(len(values)):
            value = np.float32(values[j]) * step * column_steps[j] + bias[j]
            target[j] = target[j] + value if add else value
