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
    """For each of its classes, whether that is no class of the web's."""

    def clean_components(self, axes: Tensor, web_rows: int) -> tuple[Tensor, Tensor]:
        weight = CONSTANTS.base_weight * min(1, web_rows / len(self.labels))
        weights = torch.full(self.labels.shape, weight) * self.foreign[self.labels]
        folds, add = torch.zeros_like(self.labels), partial(sums_by_fold, axes, len(self.foreign))
        (sums,) = self.rows.total(add, folds, self.labels[:, None], weights[:, None])
        (scatter,) = self.rows.total(partial(scatter_by_fold, axes), folds, weights)
        return sums[0, self.foreign], scatter[0]
