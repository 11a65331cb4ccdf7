"""The main classifier, and the two-part shape that it shares with SimNet."""

from collections.abc import Iterable
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from weakshot.core.models.backbones import Backbone
from weakshot.core.models.pca import Projection
from weakshot.core.ops.matmul import linear

HeadT = TypeVar("HeadT", bound=nn.Module)


class Network(nn.Module, Generic[HeadT]):
    """A head, on a backbone or, without one, on stored features."""

    def __init__(self, backbone: Backbone | None, head: HeadT) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def features(self, inputs: Tensor) -> Tensor:
        """Images [B, 3, S, S], or stored features [B, D], -> [B, D]."""
        return inputs if self.backbone is None else self.backbone(inputs)


class UnitFeatures(nn.Module):
    """Centre features and give them unit length, so one set of defaults suits any backbone."""

    centre: Tensor

    def __init__(self, centre: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", centre.clone())

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.normalize(features - self.centre, dim=1)


class ClassifierHead(nn.Module):
    """A linear layer on raw features when they train, or on unit ones about a fixed centre.

    With `cosine` its rows have unit length and it has no bias (SimNoiPro Eq. 7).
    """

    UNIT_SCALE = 8.0
    COSINE_SCALE = 15.0

    def __init__(
        self, width: int, classes: int, centre: Tensor | None = None, *, cosine: bool = False
    ) -> None:
        super().__init__()
        self.projection: Projection | None = None  # In training, the features come projected.
        self.unit = None if centre is None else UnitFeatures(centre)
        self.linear = nn.Linear(width, classes, bias=not cosine)
        # A random head would send random gradients into a pretrained backbone.
        for parameter in self.linear.parameters():
            nn.init.zeros_(parameter)

    @property
    def width(self) -> int:
        return len(self.projection.centre) if self.projection else self.linear.in_features

    def forward(self, features: Tensor) -> Tensor:
        """[B, D] -> logits [B, C]."""
        if self.projection is not None:
            features = self.projection(features)
        if self.unit is None:
            return self.linear(features)
        if self.linear.bias is None:
            weight = self.COSINE_SCALE * nn.functional.normalize(self.linear.weight, dim=1)
            return linear(self.unit(features), weight)
        return linear(self.UNIT_SCALE * self.unit(features), self.linear.weight) + self.linear.bias

    @torch.no_grad()
    def start_from_prototypes(self, chunks: Iterable[tuple[Tensor, Tensor, Tensor]]) -> None:
        """SimNoiPro Eq. 3, from chunks of features [n, D], labels [n] and relevance [n]."""
        assert self.unit is not None
        sums = torch.zeros_like(self.linear.weight)
        for features, labels, weights in chunks:
            sums.index_add_(0, labels, self.unit(features).mul_(weights[:, None]))
        self.linear.weight.copy_(nn.functional.normalize(sums, dim=1))

    @classmethod
    def restore(cls, state: dict[str, Tensor]) -> "ClassifierHead":
        classes, width = state["linear.weight"].shape
        head = cls(width, classes, state.get("unit.centre"), cosine="linear.bias" not in state)
        if "projection.centre" in state:
            head.projection = Projection(state["projection.centre"], state["projection.components"])
        head.load_state_dict(state)
        return head.eval()
