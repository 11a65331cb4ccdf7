"""Deciding whether two images are edits of one picture: align them, then compare fine detail.

Alignment is the inverse compositional form of Lucas and Kanade's method (Baker and Matthews 2004),
for an affine map. Coordinates are (x, y), from -1 to 1 across an image.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image

from weakshot.core.scoring.duplicates.copies import has_local_change
from weakshot.core.scoring.duplicates.filters import blur, cell_means
from weakshot.core.scoring.duplicates.placement import Placement, orient

LEVELS = ((24, 0.6), (48, 0.6), (96, 0.0))
"""The sides at which the images are aligned, each with the correlation needed to go on."""
_STEPS = 8  # The most Gauss-Newton steps at each of those sides.
_CONVERGED = 0.05  # Of a pixel.
_FLAT = 1.5
"""In levels. Detail below this is compression's, and says nothing about the picture."""
MIN_OVERLAP = 0.6
"""The share of the inner image that must lie within the outer one."""
_SHAKE = 0.04  # Of half a side: 5 px in 256.
MAX_SHEAR = 0.025
"""In radians. Edits scale and turn a picture. Two drawings of one shape also need shearing."""

# Agreement is the correlation of fine detail in a typical cell. Between photos, edits have 0.88 or
# more, and two specimens of one butterfly up to 0.77. With less to compare, strangers agree better:
# up to 0.96 for round fruit at 32 px, and 0.98 for handwritten numerals.
MAX_DISAGREEMENT = 0.16
MIN_DISAGREEMENT = 0.008
_ENOUGH_CELLS = 64
_ENOUGH_SHARE = 0.5
# A soft photo has only compression's noise at the finest level, so the level before decides. It
# must have detail nearly everywhere, as a drawing on a plain backdrop has not, and agree better.
_SOFT_SHARE = 0.8
_SOFT_DISAGREEMENT = 0.04
# Two handwritten digits of 32 px can agree to 0.99, since their few strokes fill every cell. So an
# image of up to that size must agree almost exactly if it is a drawing on a plain ground. Over half
# of a digit lies this close to its median level, and under a quarter of nine in ten such photos.
_TINY_PIXELS = 32**2
_PLAIN_LEVELS, _PLAIN_SHARE = 6, 0.4


class Overlap(NamedTuple):
    """How two aligned images of one picture differ."""

    residual: float
    """The root mean square gap in a typical cell, in levels."""
    is_changed: bool
    """Whether a part differs, as a watermark does, or an animal before a fixed camera."""
    is_moved: bool
    """Whether one is mirrored, cropped, framed or turned, which a fixed camera's frames are not."""


def overlap(first: Image.Image, second: Image.Image, start: Placement) -> Overlap | None:
    """Align two images, and describe how they differ if they show one picture.

    `start` is the rough placement from their sketches. Returns None unless most of one image
    matches a part of the other, detail for detail.
    """
    turned = Image.fromarray(orient(np.asarray(first.convert("L")), start.orientation))
    inner, outer = turned.convert("F"), second.convert("L").convert("F")
    if start.is_outer:
        inner, outer = outer, inner
    (height, y), (width, x) = start.window
    warp = np.array([[width, 0, x], [0, height, y], [0, 0, 1]])
    # Detail that only one of the two is large enough to hold cannot agree.
    finest = np.minimum(inner.size, np.multiply(outer.size, (width, height)))
    aligned = []
    for side, needed in LEVELS:
        size = np.clip(finest.round().astype(int), 8, side)
        template = np.asarray(_shrunk(inner, size))
        source = _shrunk(outer, size / np.hypot(*warp[:2, :2]))
        warp, warped, correlation = _align(template, source, warp)
        if correlation < needed or warped is None:
            return None
        aligned.append((template, warped))
        if side >= finest.max():
            break
    if _shear(warp[:2, :2], inner.size, outer.size) > MAX_SHEAR:
        return None
    is_moved = start.orientation > 0 or np.abs(warp - np.eye(3)).sum(1).max() > _SHAKE
    fine = _compare(*aligned[-1])
    if _is_tiny_drawing(template) and fine.disagreement > MIN_DISAGREEMENT:
        return None
    if not fine.agrees and not _agrees_though_soft(fine, aligned[:-1]):
        return None
    return _overlap(*aligned[-1], fine.gain, bool(is_moved))


def _is_tiny_drawing(image: np.ndarray) -> bool:
    is_plain = np.abs(image - np.median(image)) < _PLAIN_LEVELS
    return image.size <= _TINY_PIXELS and bool(is_plain.mean() > _PLAIN_SHARE)


def _shear(linear: np.ndarray, *frames: tuple[int, int]) -> float:
    """How far the map bends a right angle. The picture's true shape may be either image's."""
    shears = []
    for scaled in (np.diag(frame) @ linear for frame in frames):
        across, down = scaled.T / np.linalg.norm(scaled.T, axis=1, keepdims=True)
        shears.append(abs(across @ down))
    return float(min(shears))


def _shrunk(image: Image.Image, size: np.ndarray) -> Image.Image:
    width, height = np.maximum(4, size.round().astype(int))
    return image.resize((width, height), Image.Resampling.BICUBIC)


def _align(
    template: np.ndarray, source: Image.Image, warp: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None, float]:
    """Refine the affine `warp` [3, 3] that maps the template into the source.

    Returns the new warp, the warped source (None if too little overlaps), and the correlation of
    the two images' detail.
    """
    height, width = template.shape
    wanted = _normalised(template)
    y, x = np.meshgrid(*((2 * np.arange(n) + 1) / n - 1 for n in template.shape), indexing="ij")
    slope_y, slope_x = np.gradient(wanted, 2 / height, 2 / width)
    jacobian = np.stack([s * c for s in (slope_x, slope_y) for c in (x, y, 1)]).reshape(6, -1)
    for _ in range(_STEPS):
        warped = _warped(source, warp, (width, height))
        inside = ~np.isnan(warped)
        if inside.mean() < MIN_OVERLAP:
            return warp, None, 0
        found = _normalised(np.where(inside, warped, template))
        error = (found - wanted).ravel()
        # Cauchy's weights keep a watermark or a frame from pulling at the warp.
        weighted = jacobian * (inside.ravel() / (1 + 4 * error**2))
        step = np.linalg.solve(weighted @ jacobian.T + np.eye(6), weighted @ error).reshape(2, 3)
        if np.abs(step).sum(1).max() * max(height, width) / 2 < _CONVERGED:
            break
        warp = warp @ np.linalg.pinv(np.eye(3) + np.vstack([step, np.zeros(3)]))
    a, b = wanted[inside], found[inside]
    return warp, warped, float(a @ b / np.sqrt((a @ a) * (b @ b) + 1e-9))


def _warped(source: Image.Image, warp: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """NaN marks what lies outside the source."""

    def to_pixels(width: int, height: int) -> np.ndarray:
        return np.array([[width / 2, 0, width / 2], [0, height / 2, height / 2], [0, 0, 1]])

    matrix = to_pixels(*source.size) @ warp @ np.linalg.inv(to_pixels(*size))
    affine = (Image.Transform.AFFINE, matrix[:2].ravel().tolist(), Image.Resampling.BICUBIC)
    return np.asarray(source.transform(size, *affine, fillcolor=np.nan))


def _detail(image: np.ndarray) -> np.ndarray:
    """A band of frequencies: below compression's noise, and above shading."""
    return blur(image, 0.6) - blur(image, 1.6)


def _normalised(image: np.ndarray) -> np.ndarray:
    """Detail at one contrast everywhere, so that brightness and tone curves do not matter."""
    detail = _detail(image)
    return detail / np.sqrt(blur(detail**2, 3.0) + _FLAT**2)


class _Comparison(NamedTuple):
    disagreement: float
    """One minus the correlation of detail, in a typical cell of those that have any."""
    textured: np.ndarray
    """Which cells have detail in both images."""
    gain: float
    """The template's contrast over the other's."""

    @property
    def agrees(self) -> bool:
        cells, share = self.textured.sum() / _ENOUGH_CELLS, self.textured.mean() / _ENOUGH_SHARE
        evidence = min(1, cells) * min(1, share)
        return self.disagreement <= max(MIN_DISAGREEMENT, MAX_DISAGREEMENT * evidence)


def _details(template: np.ndarray, warped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    inside = ~np.isnan(warped)
    return _detail(template) * inside, _detail(np.where(inside, warped, template)) * inside


def _compare(template: np.ndarray, warped: np.ndarray) -> _Comparison:
    a, b = _details(template, warped)
    of_a, of_b, shared = cell_means(a * a), cell_means(b * b), cell_means(a * b)
    textured = np.minimum(of_a, of_b) > _FLAT**2
    if not textured.any():
        return _Comparison(1, textured, 1)
    correlation = np.median(shared[textured] / np.sqrt(of_a * of_b)[textured])
    return _Comparison(1 - correlation, textured, np.median(shared[textured] / of_b[textured]))


def _agrees_though_soft(fine: _Comparison, coarser: list[tuple[np.ndarray, np.ndarray]]) -> bool:
    if len(coarser) < 2 or fine.textured.mean() >= _ENOUGH_SHARE:
        return False
    coarse = _compare(*coarser[-1])
    return coarse.textured.mean() >= _SOFT_SHARE and coarse.disagreement <= _SOFT_DISAGREEMENT


def _overlap(template: np.ndarray, warped: np.ndarray, gain: float, is_moved: bool) -> Overlap:
    a, b = _details(template, warped)
    residual = np.sqrt(np.median(cell_means((a - gain * b) ** 2)))
    warped = np.where(np.isnan(warped), template, warped)
    toned = gain * warped + blur(template - gain * warped, 8.0)
    changed = has_local_change(template[None, 2:-2, 2:-2], toned[None, 2:-2, 2:-2])
    return Overlap(float(residual), changed, is_moved)
