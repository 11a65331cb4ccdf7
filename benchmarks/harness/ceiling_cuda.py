"""A CUDA kernel of nothing but float32 multiply-adds."""

import triton
import triton.language as tl

BLOCK = 1024  # Eight independent chains for each of 128 threads.


@triton.jit
def spin(values: tl.tensor, steps: int, BLOCK: tl.constexpr) -> None:
    """One multiply-add a value and step, for `steps` a multiple of 32."""
    at = values + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total, factor = tl.load(at), tl.load(values)
    for _ in range(steps // 32):
        for _ in tl.static_range(32):
            total = total * factor + total
    tl.store(at, total)
