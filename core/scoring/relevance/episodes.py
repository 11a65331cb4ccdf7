"""Classes of any sizes as one batch of equal tiles, so that one product serves them all."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from weakshot.core.ops.graphs.reciprocal import Graph, block_diagonal

TILE = 128
"""The rows in a tile. Each class is padded to whole tiles, so larger ones would waste more."""


@dataclass(frozen=True)
class Episode:
    """One class in one trial: unit features and, if needed, the graph of the rows [web; clean]."""

    web: Tensor
    clean: Tensor
    graph: Graph | None = None

    def __len__(self) -> int:
        return len(self.web) + len(self.clean)

    @property
    def clean_prototype(self) -> Tensor:
        """[D]: the direction of p_clean (Eq. 5)."""
        return torch.nn.functional.normalize(self.clean.sum(0), dim=0)


class Episodes:
    """A batch of classes, in which every per-row tensor is [tiles, TILE, ...].

    A tile holds rows of one class only. Each class has its web rows, then its clean rows, then
    zeros up to the end of its last tile.
    """

    def __init__(self, episodes: Sequence[Episode]) -> None:
        self.episodes = episodes
        sample, tiles = episodes[0].web, [-(-len(episode) // TILE) for episode in episodes]
        *self._starts, total = accumulate((TILE * count for count in tiles), initial=0)
        self.owner = torch.repeat_interleave(torch.tensor(tiles)).to(sample.device)
        """[tiles], the class of each tile."""
        rows = torch.arange(total, device=sample.device).view(-1, TILE)
        self.position = rows - self.spread(rows.new_tensor(self._starts))
        """Each row's number within its class."""
        self.web_count = rows.new_tensor([len(episode.web) for episode in episodes])
        self.clean_count = rows.new_tensor([len(episode.clean) for episode in episodes])
        self.is_web = self.position < self.spread(self.web_count)
        self.is_clean = ~self.is_web & (
            self.position < self.spread(self.web_count + self.clean_count)
        )

    def __len__(self) -> int:
        return len(self.episodes)

    @cached_property
    def features(self) -> Tensor:
        """[tiles, TILE, D]: the unit features V."""
        sample = self.episodes[0].web
        features = sample.new_zeros(self.position.numel(), sample.shape[1])
        for episode, start in zip(self.episodes, self._starts, strict=True):
            torch.cat([episode.web, episode.clean], out=features[start : start + len(episode)])
        return features.view(-1, TILE, sample.shape[1])

    @cached_property
    def affinity(self) -> Tensor:
        """The block-diagonal sparse A."""
        graphs = [episode.graph or Graph.empty(episode.web) for episode in self.episodes]
        return block_diagonal(graphs, self._starts, self.position.numel()).matrix()

    @cached_property
    def clean_prototype(self) -> Tensor:
        """[classes, D]: the direction of each class's clean prototype."""
        return torch.stack([episode.clean_prototype for episode in self.episodes])

    def spread(self, per_class: Tensor) -> Tensor:
        """[classes, ...] -> [tiles, 1, ...], which broadcasts over each class's rows."""
        return per_class.index_select(0, self.owner).unsqueeze(1)

    def total(self, per_tile: Tensor) -> Tensor:
        """[tiles, ...] -> [classes, ...], summed."""
        return per_tile.new_zeros(len(self), *per_tile.shape[1:]).index_add(0, self.owner, per_tile)

    def web_range(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest value among each class's web rows, spread over its tiles."""
        both = torch.stack([-values, values], dim=1).masked_fill_(~self.is_web[:, None], -torch.inf)
        owners = self.owner[:, None].expand(-1, 2)
        tops = values.new_full((len(self), 2), -torch.inf).scatter_reduce_(
            0, owners, both.amax(2), "amax"
        )
        minimum, greatest = self.spread(tops).unbind(2)
        return -minimum, greatest

    def neighbour_sums(self, values: Tensor) -> Tensor:
        """A @ values, for [tiles, TILE]. Differentiable."""
        return _SymmetricProduct.apply(values.flatten(), self.affinity).view_as(values)

    def web_values(self, values: Tensor) -> list[Tensor]:
        """Split values [tiles, TILE] into a view of each class's web rows."""
        flat = values.flatten()
        return [
            flat[at : at + len(e.web)] for e, at in zip(self.episodes, self._starts, strict=True)
        ]

    def from_web_values(self, values: Sequence[Tensor]) -> Tensor:
        """Lay out each class's web values as [tiles, TILE], with zeros in all other rows."""
        rows = values[0].new_zeros(self.position.shape)
        for target, class_values in zip(self.web_values(rows), values, strict=True):
            target.copy_(class_values)
        return rows


class _SymmetricProduct(torch.autograd.Function):
    """A symmetric sparse matrix times a vector, which spares autograd's transpose in each step."""

    @staticmethod
    def forward(ctx: Any, vector: Tensor, matrix: Tensor) -> Tensor:
        ctx.matrix = matrix
        return matrix @ vector

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.matrix @ grad.contiguous(), None
