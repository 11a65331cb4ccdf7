"""Base classes lend their spread to the metric, and their means to the background."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from weakshot.core.scoring.auto.components import scatter_by_fold, sums_by_fold
from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.evidence.base import Evidence
from weakshot.core.scoring.auto.rows import Rows


@dataclass(frozen=True)
class BaseClasses(Evidence):
    """Clean rows of other classes, which show how the images of one class vary."""

    rows: Rows
    labels: Tensor
    foreign: Tensor
    """A mask over the base classes: those that are not web classes too. Only these are used."""

    def take(self, rows: Tensor) -> Evidence:
        return BaseClasses(self.rows, self.labels.to(rows.device), self.foreign.to(rows.device))

    def clean_components(self, axes: Tensor, web_rows: int) -> tuple[Tensor, Tensor]:
        """Return the sums and the scatter of the foreign classes, weighed against the web rows."""
        weight = CONSTANTS.base_weight * min(1, web_rows / len(self.labels))
        weights = torch.full(self.labels.shape, weight) * self.foreign[self.labels]
        # Base rows are never judged, so they need no folds, and all go into fold 0.
        folds, add = torch.zeros_like(self.labels), partial(sums_by_fold, axes, len(self.foreign))
        (sums,) = self.rows.total(add, folds, self.labels[:, None], weights[:, None])
        (scatter,) = self.rows.total(partial(scatter_by_fold, axes), folds, weights)
        return sums[0, self.foreign], scatter[0]
