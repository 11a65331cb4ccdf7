"""The main classifier, and the two-part shape that it shares with SimNet."""

from typing import Generic, TypeVar

from torch import Tensor, nn

from weakshot.core.backbones import Backbone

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
    """A linear layer: on raw features when they train, or on unit ones about a fixed centre."""

    UNIT_SCALE = 8.0

    def __init__(self, width: int, classes: int, centre: Tensor | None = None) -> None:
        super().__init__()
        self.unit = None if centre is None else UnitFeatures(centre)
        self.linear = nn.Linear(width, classes)
        # A random head would send random gradients into a pretrained backbone.
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, features: Tensor) -> Tensor:
        """[B, D] -> logits [B, C]."""
        if self.unit is not None:
            features = self.UNIT_SCALE * self.unit(features)
        return self.linear(features)

    @classmethod
    def restore(cls, state: dict[str, Tensor]) -> "ClassifierHead":
        classes, width = state["linear.weight"].shape
        head = cls(width, classes, state.get("unit.centre"))
        head.load_state_dict(state)
        return head.eval()
