"""SimNoiPro's GCN for one class under many weightings of its loss at once.

The settings share the graph, ÃV, the initial parameters and the dropout masks. So each hidden unit
is one product for all S of them, which runs at the hardware's peak, and takes only the half of the
rows that dropout keeps. The gradients are explicit: a name such as `of_x` is the loss's gradient
with respect to x.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from weakshot.core.ops.matmul import linear
from weakshot.core.ops.tiles import row_tiles
from weakshot.core.scoring.relevance.cpu_kernels import HIDDEN, LINE
from weakshot.core.scoring.relevance.episodes import Episode
from weakshot.core.scoring.relevance.gcn import KEPT, Draws, learning_rate
from weakshot.core.scoring.relevance.losses import ranked_clusters
from weakshot.core.scoring.relevance.scorers import Options

MAX_HIDDEN_VALUES = 1 << 28
"""Bounds the hidden layer [16, N, S]. A larger class takes its settings a few at a time."""
_TINY = 1e-30

Reweigh = Callable[[Tensor, Tensor], Tensor]
"""From the loss's weights and the prototypes' cosines, both [T + 1, S], to a step's weights."""


@torch.no_grad()
def fit_stacked(
    episode: Episode,
    weights: Tensor,
    options: Options,
    *,
    in_bfloat16: bool = False,
    reweigh: Reweigh = lambda weights, cosines: weights,
) -> Tensor:
    """Train a GCN for each column of `weights` [T + 1, S], and return the raw relevance [web, S].

    A column is what `loss_weights` gives. In float32, the result matches `gcn.fit_relevance`.
    """
    dtype = torch.bfloat16 if in_bfloat16 else episode.web.dtype
    stack, slope = _Stack(episode, options, dtype), _Slope(episode, options, dtype, reweigh)
    parts = weights.to(episode.web).split(max(1, MAX_HIDDEN_VALUES // (HIDDEN * len(episode))), 1)
    return torch.cat([stack.fit(part, slope) for part in parts], dim=1)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, in the dtype of `left`. It is [M, K] or a batch of those, as `right` is."""
    right = right.to(left.dtype)
    if left.dtype == torch.bfloat16 or left.is_cuda:
        return left @ right
    if left.ndim == 2:
        return linear(left, right.T)
    return torch.stack([*map(_product, left, right)])


class _Slope:
    """The gradient of Eq. 12-13 for the relevance.

    Each web row is split into its part along the clean prototype and the rest. A prototype's cosine
    is then along / √(along² + rest²), and the rests enter only through their dot products. No two
    large terms cancel, so bfloat16 suffices for those.
    """

    def __init__(
        self, episode: Episode, options: Options, dtype: torch.dtype, reweigh: Reweigh
    ) -> None:
        self.along, self.reweigh = episode.web @ episode.clean_prototype[:, None], reweigh
        rest = episode.web - self.along * episode.clean_prototype
        # In a small class, one product with the Gram matrix costs less than two with the rows.
        factors = [rest @ rest.T] if len(rest) < 2 * rest.shape[1] else [rest.T, rest]
        self.factors = [factor.to(dtype).contiguous() for factor in factors]
        self.clusters = None
        if options.simnoipro.grouping == "kmeans":
            self.clusters = ranked_clusters(episode, options.simnoipro.groups, options.seed)

    def __call__(self, r: Tensor, weights: Tensor) -> Tensor:
        """[web, S], [T + 1, S] -> [web, S]."""
        count = len(weights) - 1
        groups = self._groups(r, count)
        dots = r.new_zeros(len(r), count, r.shape[1], dtype=self.factors[0].dtype)
        dots.scatter_(1, groups[:, None], r[:, None].to(dots))
        for factor in self.factors:
            dots = _product(factor, dots.flatten(1)).unflatten(1, (count, -1))
        # Each row's rest times that of its group's prototype, and that of the whole one.
        own, whole = dots.gather(1, groups[:, None])[:, 0].to(r), dots.sum(1).to(r)

        def totals(in_group: Tensor, in_whole: Tensor) -> Tensor:
            sums = torch.zeros_like(weights).scatter_add_(0, groups, r * in_group)
            sums[-1] = (r * in_whole).sum(0)
            return sums

        along, rest_squared = totals(self.along, self.along), totals(own, whole).clamp_min_(0)
        lengths = (along.square() + rest_squared).sqrt_().clamp_min_(1e-12)
        scale = self.reweigh(weights, along / lengths) / lengths
        of_along, of_dots = scale * (rest_squared / lengths**2), -scale * (along / lengths**2)
        slope = (of_along[:-1] + of_along[-1]).gather(0, groups).mul_(self.along)
        return slope.addcmul_(own, of_dots.gather(0, groups)).addcmul_(whole, of_dots[-1])

    def _groups(self, r: Tensor, count: int) -> Tensor:
        if self.clusters is not None:
            return self.clusters[:, None].expand_as(r)
        least, greatest = r.amin(0), r.amax(0)
        share = (r - least) * (count / (greatest - least).clamp_min(_TINY))
        return share.long().clamp_(0, count - 1)  # A NaN casts to anything.


class _Kept:
    """The rows that dropout keeps for each hidden unit, from the mask [N, 16].

    Each unit's list is filled up to M places with the row number N, which stands for zeros.
    """

    def __init__(self, mask: Tensor) -> None:
        ranks = mask.T.cumsum(1)
        # Each new length costs oneDNN a kernel, so it is rounded up. The last place stays empty.
        size = int(ranks[:, -1].max()) // 8 * 8 + 8
        places = torch.where(mask.T, ranks - 1, size - 1)
        numbers = torch.where(mask.T, torch.arange(len(mask), device=mask.device), len(mask))
        self.rows = places.new_full((HIDDEN, size), len(mask)).scatter_(1, places, numbers)
        self._places = (places.T + size * torch.arange(HIDDEN, device=mask.device)).contiguous()

    def take(self, values: Tensor, places: slice = slice(None)) -> Tensor:
        """Map [N + 1, K] to [16, places, K]."""
        return values.index_select(0, self.rows[:, places].flatten()).unflatten(0, (HIDDEN, -1))

    def tiles(self, values: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield what `take` gives for a few places at a time."""
        for places in row_tiles(self.rows.shape[1], HIDDEN * values.shape[1], values.device):
            yield places, self.take(values, places)

    def row_sums(self, values: Tensor) -> Tensor:
        """Sum [16, M, S] over the units that kept each row, into [N, S]."""
        return embedding_bag(self._places, values.flatten(0, 1), mode="sum")


class _Stack:
    """The GCNs of one class. In every tensor, the settings lie along the last dimension."""

    def __init__(self, episode: Episode, options: Options, dtype: torch.dtype) -> None:
        assert episode.graph is not None
        self.settings, self.web = options.relevance, len(episode.web)
        v, self.affinity = torch.cat([episode.web, episode.clean]), episode.graph.matrix()
        self.inverse_degree = 1 / (1 + self.affinity @ v.new_ones(len(v), 1))
        # A column of ones makes the bias a part of Θ1. Zeros fill the last cache line, and row N.
        smoothed = pad(self._with_neighbours(v) * self.inverse_degree, (0, 1), value=1)
        self.smoothed = pad(smoothed, (0, -smoothed.shape[1] % LINE, 0, 1)).to(dtype)
        self.draws = Draws(options.seed, torch.arange(len(v), device=v.device), v)

    def fit(self, weights: Tensor, slope: _Slope) -> Tensor:
        theta, bias, *rest = self.draws.parameters()
        theta = torch.cat([theta, bias[None]]).T
        theta = pad(theta, (0, self.smoothed.shape[1] - theta.shape[1]))
        # Θ1 [16, D, S], Θ2 [16, 1, S] and the output's bias [S].
        starts, count = (theta, rest[0][:, None], rest[1]), weights.shape[1]
        parameters = [start[..., None].expand(*start.shape, count).clone() for start in starts]
        first, second, last = parameters
        optimizer = torch.optim.Adam(
            parameters, weight_decay=self.settings.weight_decay, fused=True
        )
        # These two are the largest tensors, and fresh memory in each step would be slow to touch.
        first.grad, rounded = torch.empty_like(first), first.to(self.smoothed)
        of_logits = weights.new_zeros(len(self.inverse_degree), count)
        for step in range(self.settings.steps):
            kept, scaled = _Kept(self.draws.dropout(step) > 0), KEPT * second
            hidden = self._hidden(kept, rounded.copy_(first))
            r = self._relevance(kept, hidden, scaled, last)
            of_logits[: self.web] = slope(r, weights) * r * (1 - r)
            of_column = pad(self._with_neighbours(of_logits * self.inverse_degree), (0, 0, 0, 1))
            of_units = kept.take(of_column.to(hidden))
            last.grad = of_logits.sum(0)
            second.grad = KEPT * (hidden * of_units).sum(1, keepdim=True).to(second)
            self._backward(kept, hidden.sign_().mul_(of_units).mul_(scaled.to(hidden)), first.grad)
            optimizer.param_groups[0]["lr"] = learning_rate(step, self.settings)
            optimizer.step()
        kept = _Kept(torch.ones(len(of_logits), HIDDEN, dtype=torch.bool, device=first.device))
        return self._relevance(kept, self._hidden(kept, rounded.copy_(first)), second, last)

    def _hidden(self, kept: _Kept, first: Tensor) -> Tensor:
        """[16, M, S]."""
        return torch.cat(
            [_product(rows, first) for _, rows in kept.tiles(self.smoothed)], 1
        ).relu_()

    def _relevance(self, kept: _Kept, hidden: Tensor, second: Tensor, last: Tensor) -> Tensor:
        """[web, S]."""
        column = kept.row_sums(hidden * second.to(hidden)).to(second)
        return (self._with_neighbours(column) * self.inverse_degree + last)[: self.web].sigmoid_()

    def _backward(self, kept: _Kept, of_hidden: Tensor, of_first: Tensor) -> None:
        """Write Θ1's gradient into `of_first`."""
        for places, rows in kept.tiles(self.smoothed):
            part = _product(rows.mT, of_hidden[:, places])
            (of_first.add_ if places.start else of_first.copy_)(part)

    def _with_neighbours(self, values: Tensor) -> Tensor:
        return torch.addmm(values, self.affinity, values)
