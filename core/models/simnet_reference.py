"""SimNet's head as the paper draws it, which the factored one is tested and timed against."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from weakshot.core.models.simnet import SimNetHead


class ConcatenatingHead(nn.Module):
    """SimNet's head as the paper draws it, with a copy of a factored head's weights."""

    def __init__(
        self, head: SimNetHead, linear: Callable[[Tensor, Tensor], Tensor] = nn.functional.linear
    ) -> None:
        super().__init__()
        self.unit, self.norm, self.out = (
            copy.deepcopy(m) for m in (head.unit, head.norm, head.out)
        )
        self.weight = nn.Parameter(
            torch.cat([head.first.weight, head.second.weight], dim=1).detach()
        )
        self._linear = linear
        self.train(head.training)

    def relations(self, *domains: Tensor) -> tuple[Tensor, ...]:
        """Features [M, D] of each domain -> its relation features [M², H], in one BatchNorm."""
        pairs = [_enumerate(self.unit(features)) for features in domains]
        joined = pairs[0] if len(pairs) == 1 else torch.cat(pairs)
        relations = self.norm(self._linear(joined, self.weight)).relu_()
        return relations.split([len(p) for p in pairs]) if len(pairs) > 1 else (relations,)

    def forward(self, features: Tensor) -> Tensor:
        """Map features [M, D] to the logits [M, M] of all their pairs."""
        return self.out(self.relations(features)[0]).view(len(features), len(features))


def _enumerate(x: Tensor) -> Tensor:
    """The paper's Enum layer: [M, D] -> [M², 2D]."""
    shape = (len(x), *x.shape)
    return torch.cat([x[:, None].expand(shape), x[None].expand(shape)], dim=2).flatten(0, 1)
