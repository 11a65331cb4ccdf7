"""The two-layer GCN of Eq. 1, trained for many classes at once with each class's own parameters."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from weakshot.core.rng import generator
from weakshot.core.scoring.relevance.cpu_kernels import HIDDEN
from weakshot.core.scoring.relevance.episodes import Episodes
from weakshot.core.settings import RelevanceSettings

KEPT = 2.0
"""What dropout of a half multiplies the units that it keeps by."""
_MASKS = 1 << 12
"""The size of the pool of dropout masks. As a power of two, any odd stride visits them all."""

Loss = Callable[[Tensor], Tensor]
"""From the logits [tiles, TILE] to the sum of the classes' losses."""


class Draws:
    """The GCN's initial parameters and dropout masks.

    They depend only on the seed and on a row's index within its class, so a class gets the same
    result in any batch and from every implementation.

    Args:
        seed: The run's seed.
        position: Each row's index within its class, in any shape.
        like: Features [..., D] that give the width, the dtype and the device.
    """

    def __init__(self, seed: int, position: Tensor, like: Tensor) -> None:
        self._seed, self._like = seed, like
        self.masks = self._tensor(KEPT * generator(seed, "masks").integers(0, 2, (_MASKS, HIDDEN)))
        # Each row walks the pool of masks with a start and an odd stride of its own.
        walks = generator(seed, "walks").integers(0, _MASKS, (int(position.max()) + 1, 2))
        self._start, stride = (
            torch.from_numpy(walks.T).to(position.device)[:, position.flatten()].contiguous()
        )
        self._stride, self._shape = stride | 1, (*position.shape, HIDDEN)

    def parameters(self) -> list[Tensor]:
        """Θ1 [D, 16], its bias, Θ2 [16] and its bias, uniform within 1 / √(outputs)."""
        rng, bound = generator(self._seed, "gcn"), HIDDEN**-0.5
        shapes = (((self._like.shape[-1], HIDDEN), bound), (HIDDEN, bound), (HIDDEN, 1), ((), 1))
        return [self._tensor(rng.uniform(-limit, limit, shape)) for shape, limit in shapes]

    def chosen(self, step: int) -> Tensor:
        """Return the index into `masks` that each row takes at this step, flattened."""
        return (self._start + step * self._stride) & (_MASKS - 1)

    def dropout(self, step: int) -> Tensor:
        """Return this step's masks [*position.shape, 16], whose values are 0 or KEPT."""
        return self.masks.index_select(0, self.chosen(step)).view(self._shape)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=self._like.dtype, device=self._like.device)


def learning_rate(step: int, settings: RelevanceSettings) -> float:
    """Return the rate, which falls tenfold after each 30% of the steps (30 of the paper's 100)."""
    return settings.lr * 0.1 ** (10 * step // (3 * settings.steps))


@torch.enable_grad()
def fit_relevance(batch: Episodes, loss: Loss, settings: RelevanceSettings, seed: int) -> Tensor:
    """Train a GCN for each class, and return every row's relevance as [tiles, TILE].

    It is Eq. 1: r = sigmoid(Ã relu(Ã V Θ1) Θ2), with Ã = D⁻¹(A + I).
    """
    flat = batch.features.flatten(0, 1)
    inverse_degree = 1 / (1 + batch.neighbour_sums(flat.new_ones(batch.position.shape)))
    # Ã and V are fixed, so ÃV is computed once, and the second layer propagates one column.
    smoothed = torch.addmm(flat, batch.affinity, flat).view_as(batch.features)
    smoothed *= inverse_degree[..., None]
    draws = Draws(seed, batch.position, flat)
    parameters = [
        p.expand(len(batch), *p.shape).clone().requires_grad_() for p in draws.parameters()
    ]
    # Adam works element by element, so one optimiser is the same as one for each class.
    optimizer = torch.optim.Adam(parameters, weight_decay=settings.weight_decay, fused=True)

    def logits(dropout: Tensor | None) -> Tensor:
        first, first_bias, second, second_bias = map(batch.spread, parameters)
        hidden = (smoothed @ first.squeeze(1) + first_bias).relu_()
        column = ((hidden if dropout is None else hidden * dropout) * second).sum(2)
        return (column + batch.neighbour_sums(column)) * inverse_degree + second_bias

    for step in range(settings.steps):
        optimizer.param_groups[0]["lr"] = learning_rate(step, settings)
        loss(logits(draws.dropout(step))).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return logits(None).sigmoid()
