"""The numbers behind the report's charts, as SVG paths in a box of 100 × 100."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_MAX_POINTS = 200
_MEASURED_ON = {"test": "test images", "val": "validation images", "clean": "held-out clean images"}


class Histogram(NamedTuple):
    """An SVG path, and the count of its tallest bin."""

    path: str
    tallest: int


class Curve(NamedTuple):
    """One loss as an SVG path, with the range of its values and its last step."""

    stage: str
    name: str
    path: str
    low: float
    high: float
    steps: int


class Bars(NamedTuple):
    """Top-1 accuracies by title, and a description of the images that they were measured `on`."""

    on: str
    top1: dict[str, float]


def histogram(scores: np.ndarray, bins: int) -> Histogram:
    """Draw the histogram of `scores` [N] from 0 to 1."""
    counts = np.histogram(scores, bins, (0, 1))[0]
    tops = 100 - np.ceil(100 * counts / counts.max())
    steps = "".join(f"V{top:.0f}h{100 / bins:g}" for top in tops)
    return Histogram(f"M0 100{steps}V100z", int(counts.max()))


def training_curves(points: Mapping[tuple[str, str], Sequence[tuple[int, float]]]) -> list[Curve]:
    """Draw the losses among `CurveWriter.points`, each thinned to at most _MAX_POINTS."""
    curves = []
    for (stage, name), series in points.items():
        if name.startswith("loss/") and len(series) > 1:
            steps, values = np.array(series[:: -(-len(series) // _MAX_POINTS)]).T
            low, high, last = min(0, values.min()), values.max(), series[-1][0]
            heights = 100 - 100 * (values - low) / (high - low or 1)
            line = " ".join(
                f"{100 * x / last:.1f} {y:.1f}" for x, y in zip(steps, heights, strict=True)
            )
            curves.append(Curve(stage, name.removeprefix("loss/"), f"M{line}", low, high, last))
    return curves


def accuracy_bars(metrics: Mapping[str, Any]) -> Bars | None:
    """Pick the run's and its baselines' top-1 out of metrics.json, if it has any accuracy."""
    by_role = {"test": metrics, "val": metrics.get("val", {}), "clean": metrics.get("estimate", {})}
    on = next((role for role, figures in by_role.items() if "top1" in figures), None)
    if on is None:
        return None
    baselines, titles = metrics.get("baselines", {}), {"plain": "plain", "clean_only": "clean only"}
    top1 = {title: baselines[key] for key, title in titles.items() if key in baselines}
    return Bars(
        f"{by_role[on]['images']:,} {_MEASURED_ON[on]}", {"this run": by_role[on]["top1"], **top1}
    )
