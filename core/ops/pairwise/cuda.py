"""The pairwise kernels for CUDA, in Triton.

Both are outer-product loops: each step loads one vector per side and updates a tile held in
registers. A reduction too narrow to fill the GPU is split, and the parts are added in a fixed
order. The tiling is autotuned, and changes no sum's order, so results are repeatable.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILINGS = ((64, 64, 4), (32, 128, 4), (32, 64, 2), (64, 128, 8))
"""The autotuner's choices, as a tile's rows, its columns and the warps that share it.

With more values for each thread, the tile would spill out of the registers.
"""
PADDING = 128  # Every tiling's sides divide this, so padded inputs hold whole tiles.
_PROGRAMS = 512  # In squares of the padding: enough to give each of an H100's 132 SMs several.
_MIN_DEPTH = 64  # The fewest terms in a part of a split sum, as each part stores a whole tile.

_autotuned = triton.autotune(
    [triton.Config({"DOWN": down, "ACROSS": across}, warps) for down, across, warps in TILINGS],
    key=["scale"],
    reset_to_zero=["out"],
)


@_autotuned
@triton.jit(do_not_specialize=["scale"])
def max_kernel(
    a_t: tl.tensor,
    b_t: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    rows: int,
    columns: int,
    depth: int,
    span: int,
    scale: int,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """out[part] += Σ_h w[h] max(a_t[h, :, None], b_t[h, None, :]), over the part's span of h."""
    across = columns // ACROSS
    i = (tl.program_id(0) // across * DOWN + tl.arange(0, DOWN))[:, None]
    j = (tl.program_id(0) % across * ACROSS + tl.arange(0, ACROSS))[None, :]
    part = tl.program_id(1).to(tl.int64)
    first = part * span
    a_t += first * rows
    b_t += first * columns
    w += first
    out += (part * rows + i) * columns + j
    # Loading the zeros gives each thread an 8 × 4 patch; from tl.zeros it gets 32 × 1, and then
    # needs a load for every term.
    total = tl.load(out)
    for _ in tl.range(tl.minimum(span, depth - tl.program_id(1) * span), loop_unroll_factor=4):
        total += tl.load(w) * tl.maximum(tl.load(a_t + i), tl.load(b_t + j))
        a_t += rows
        b_t += columns
        w += 1
    tl.store(out, total)


@_autotuned
@triton.jit(do_not_specialize=["scale"])
def mask_kernel(
    side: tl.tensor,
    other: tl.tensor,
    g_t: tl.tensor,
    out: tl.tensor,
    rows: int,
    width: int,
    depth: int,
    span: int,
    scale: int,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """out[part] += Σ_j g_t[j, :, None] [side > -other[j, None, :]], over the part's span of j."""
    across = width // ACROSS
    i = (tl.program_id(0) // across * DOWN + tl.arange(0, DOWN))[:, None]
    h = (tl.program_id(0) % across * ACROSS + tl.arange(0, ACROSS))[None, :]
    part = tl.program_id(1).to(tl.int64)
    g_t += part * span * rows
    other += part * span * width
    floors = -tl.load(side + i.to(tl.int64) * width + h)
    out += (part * rows + i) * width + h
    total = tl.load(out)
    for _ in tl.range(tl.minimum(span, depth - tl.program_id(1) * span), loop_unroll_factor=4):
        total = tl.where(tl.load(other + h) > floors, total + tl.load(g_t + i), total)
        g_t += rows
        other += width
    tl.store(out, total)


def max_sums(a: Tensor, b: Tensor, w: Tensor) -> Tensor:
    """Σ_h w_h max(a_ih, -b_jh): [M, H], [N, H], [H] -> [M, N]."""
    a_t, b_t = _padded(a.T), _padded(-b.T)
    sums = _launch(max_kernel, (a_t, b_t, w.contiguous()), a_t.shape[1], b_t.shape[1], len(w))
    return _cropped(sums, len(a), len(b))


def mask_sums(a: Tensor, b: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Return the backward pass's sums P [M, H] and Q [N, H], from the logits' gradient g [M, N].

    The package's docstring defines them.
    """
    return _one_side(a, b, g.T), _one_side(b, a, g)


def _one_side(side: Tensor, other: Tensor, g_t: Tensor) -> Tensor:
    tiles = _padded(side, rows=True)
    rows, width = tiles.shape
    sums = _launch(mask_kernel, (tiles, _padded(other), _padded(g_t)), rows, width, len(other))
    return _cropped(sums, *side.shape)


def _cropped(padded: Tensor, rows: int, columns: int) -> Tensor:
    """Remove the padding by copying, never by a view.

    Callers change the result in place, which autograd forbids for a view that an operator returned.
    """
    if padded.shape == (rows, columns):
        return padded
    return padded[:rows, :columns].clone(memory_format=torch.contiguous_format)


def _padded(matrix: Tensor, *, rows: bool = False) -> Tensor:
    """Contiguous, with whole tiles of columns, so that the kernels' loads need no mask."""
    below, right = -matrix.shape[0] % PADDING if rows else 0, -matrix.shape[1] % PADDING
    if below or right:
        matrix = torch.nn.functional.pad(matrix, (0, right, 0, below))
    return matrix.contiguous()


def _launch(
    kernel: triton.runtime.Autotuner,
    inputs: tuple[Tensor, ...],
    rows: int,
    columns: int,
    depth: int,
) -> Tensor:
    """Run a kernel whose output is [rows, columns], each value a sum of `depth` terms.

    If there are too few tiles to fill the GPU, the sum is split into parts of `span` terms.
    """
    tiles = (rows // PADDING) * (columns // PADDING)
    span = max(_MIN_DEPTH, triton.cdiv(depth, max(1, _PROGRAMS // tiles)))
    parts = triton.cdiv(depth, span)
    out = inputs[0].new_zeros(parts * rows, columns)
    # `scale` is only the autotuner's key. Classes come in all sizes and tuning takes time, so
    # problems within a factor of about four share one tuning.
    scale = (tiles * depth).bit_length() // 2
    launch = kernel[lambda meta: (rows * columns // (meta["DOWN"] * meta["ACROSS"]), parts)]
    with torch.cuda.device_of(out):
        launch(*inputs, out, rows, columns, depth, span, scale)
    return out if parts == 1 else out.view(parts, rows, columns).sum(0)
