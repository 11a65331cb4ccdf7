"""From class probabilities to the columns of a prediction."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from weakshot.core.errors import UsageError, check_range

UNKNOWN = "unknown"


@dataclass(frozen=True)
class Answers:
    classes: list[str]
    top_k: int = 1
    threshold: float = 0
    """Below this probability, the first label is UNKNOWN."""

    def __post_init__(self) -> None:
        check_range(self, 0, 1, "threshold")
        if self.top_k < 1:
            raise UsageError(f"top-k must be at least 1, not {self.top_k}")

    @property
    def columns(self) -> list[str]:
        ranks = ["", *(f"_{rank + 1}" for rank in range(1, min(self.top_k, len(self.classes))))]
        return ["source", *(name + rank for rank in ranks for name in ("label", "probability"))]

    def cells(self, probabilities: np.ndarray) -> list[str | float]:
        """One image's labels, each followed by its probability."""
        order = (-probabilities).argsort(kind="stable")[: self.top_k]
        cells: list[str | float] = []
        for index in order:
            cells += [self.classes[index], round(float(probabilities[index]), 6)]
        return cells if probabilities[order[0]] >= self.threshold else [UNKNOWN, *cells[1:]]

    def table(self, sources: list[str], probabilities: np.ndarray) -> pa.Table:
        rows = [[name, *self.cells(row)] for name, row in zip(sources, probabilities, strict=True)]
        kinds = [pa.float32() if "probability" in name else pa.string() for name in self.columns]
        columns = [pa.array([row[at] for row in rows], kind) for at, kind in enumerate(kinds)]
        return pa.table(columns, self.columns)
