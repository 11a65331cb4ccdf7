"""What turns a classifier's logits into probabilities: a temperature, and "none of these".

`core/scoring/calibration.py` fits both.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from weakshot.core.models.classifier import ClassifierHead
from weakshot.core.ops.matmul import linear

NEIGHBOURS = 3
"""Closeness to a set is the mean cosine to this many of its images, so that no one decides."""
SIGNS = 3
"""The number of columns that `Calibration.signs` gives."""
ABSENT = -2.0
"""Below every cosine. It stands in for the cosine to an exemplar that must not count."""


class Calibration(nn.Module):
    """A temperature, and a logistic model of whether an image is of none of the classes.

    Args:
        centre: [D], subtracted from features before they are scaled to unit length.
        exemplars: [M, D], unit features of training images and of outliers, in float16.
        owners: [M], the class of each exemplar, or -1 for an outlier.
        named: [C], false for a catch-all class, whose images are of none of the classes.
    """

    centre: Tensor
    exemplars: Tensor
    owners: Tensor
    named: Tensor
    temperature: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, centre: Tensor, exemplars: Tensor, owners: Tensor, named: Tensor) -> None:
        super().__init__()
        given = {"centre": centre, "exemplars": exemplars, "owners": owners, "named": named}
        fitted = {
            "temperature": torch.ones(1),
            "weight": torch.zeros(SIGNS),
            "bias": torch.zeros(1),
        }
        for name, value in (given | fitted).items():
            self.register_buffer(name, value)

    def cosines(self, features: Tensor) -> Tensor:
        """Map features [B, D] to their cosines [B, M] with the exemplars."""
        return linear(
            nn.functional.normalize(features - self.centre, dim=1), self.exemplars.float()
        )

    def signs(self, cosines: Tensor, logits: Tensor) -> Tensor:
        """Map cosines [B, M] and logits [B, C] to signs [B, SIGNS] that an image is of no class.

        They are a low best logit, a low closeness to the best class's exemplars, and the lead of
        the outliers over those exemplars. The lead counts only if there is one: being far from the
        outliers that a run happened to find says little.
        """
        top, best = logits.masked_fill(~self.named, -torch.inf).max(1)
        to_class = _closeness(cosines, self.owners == best[:, None])
        to_outliers = _closeness(cosines, self.owners[None] < 0)
        return torch.stack([-top, -to_class, (to_outliers - to_class).relu()], 1)

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        """Map features [B, D] and their logits [B, C] to the probability [B] of no class."""
        signs = self.signs(self.cosines(features), logits)
        return ((signs * self.weight).sum(1) + self.bias).sigmoid()

    @classmethod
    def restore(cls, state: Mapping[str, Tensor]) -> "Calibration":
        """Rebuild a calibration from its state dict alone."""
        calibration = cls(state["centre"], state["exemplars"], state["owners"], state["named"])
        calibration.load_state_dict(state)
        return calibration


def _closeness(cosines: Tensor, members: Tensor) -> Tensor:
    """Return the mean [B] of the cosines to the nearest members, or 0 where there is no member."""
    nearest = cosines.masked_fill(~members, ABSENT).topk(min(NEIGHBOURS, cosines.shape[1])).values
    return nearest.relu().sum(1) / (nearest > ABSENT).float().sum(1).clamp_min(1)


class Outputs(NamedTuple):
    """What a saved model says of a batch."""

    logits: Tensor
    """[B, C], before the temperature. They rank the classes even where probabilities underflow."""
    probabilities: Tensor
    """[B, C], among the trained classes."""
    none_of_these: Tensor | None
    """[B], or None if the model has no calibration."""


class CalibratedHead(nn.Module):
    """A saved model's head with its calibration, which models of version 0.1.0 lack."""

    def __init__(self, head: ClassifierHead, calibration: Calibration | None) -> None:
        super().__init__()
        self.head, self.calibration = head, calibration

    def forward(self, features: Tensor) -> Outputs:
        """Classify features [B, D], which are taken before any projection."""
        logits = self.head(features)
        if self.calibration is None:
            return Outputs(logits, logits.softmax(1), None)
        if self.head.projection is not None:
            features = self.head.projection(features)
        probabilities = (logits / self.calibration.temperature).softmax(1)
        return Outputs(logits, probabilities, self.calibration(features, logits))
