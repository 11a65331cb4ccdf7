"""Training the GCN on a CPU, with explicit gradients. `gcn` and `losses` do the same for a GPU.

Classes train one at a time so that each stays in the cache. Autograd is not used, because its
overhead would be most of a step. A name such as `of_x` is the loss's gradient with respect to x.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from weakshot.core.ops.graphs.reciprocal import Graph, block_diagonal
from weakshot.core.ops.simd import match_threads
from weakshot.core.ops.tiles import row_tiles
from weakshot.core.scoring.relevance import cpu_kernels as kernels
from weakshot.core.scoring.relevance.cpu_kernels import HIDDEN
from weakshot.core.scoring.relevance.episodes import Episode
from weakshot.core.scoring.relevance.gcn import KEPT, Draws, learning_rate
from weakshot.core.scoring.relevance.losses import loss_weights, ranked_clusters
from weakshot.core.settings import RelevanceSettings, SimNoiProSettings

_CHUNK_ROWS, _MAX_CHUNKS = 512, 64
_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8  # torch.optim.Adam's defaults, as in `gcn`.
_TINY = 1e-30

Slope = Callable[[np.ndarray], np.ndarray]
"""From the relevance of the rows [web; clean] to the loss's gradient for their logits."""


def binary_slope(episode: Episode, noisy_weight: float) -> Slope:
    """Return the gradient function of Eq. 2, the binary loss with λ = `noisy_weight`."""
    web, clean = len(episode.web), len(episode.clean)
    return lambda r: np.concatenate([r[:web] * (noisy_weight / web), (r[web:] - 1) / clean])


def similarity_slope(episode: Episode, settings: SimNoiProSettings, seed: int) -> Slope:
    """Return the gradient function of Eq. 12-13, SimNoiPro's loss on prototypes."""
    v, count, cuts = episode.web.contiguous().numpy(), settings.groups, _cuts(len(episode.web))
    clean, weights = episode.clean_prototype.numpy(), np.array(loss_weights(settings), v.dtype)
    clusters = (
        ranked_clusters(episode, count, seed).numpy() if settings.grouping == "kmeans" else None
    )
    parts = np.empty((len(cuts) - 1, count, v.shape[1]), v.dtype)

    def slope(relevance: np.ndarray) -> np.ndarray:
        r, result, groups = relevance[: len(v)], np.zeros_like(relevance), clusters
        if groups is None:
            share = (r - r.min()) / max(np.ptp(r), _TINY)
            groups = (share * count).astype(np.int64).clip(0, count - 1)  # A NaN casts to anything.
        kernels.group_sums(v, r, groups, cuts, parts)
        sums = parts.sum(0)
        prototypes = np.vstack([sums, sums.sum(0)])
        lengths = np.maximum(np.sqrt(np.square(prototypes).sum(1, keepdims=True)), 1e-12)
        units = prototypes / lengths
        # The gradient of cos(p, clean) for p is clean's part orthogonal to p, over |p|.
        pulls = weights[:, None] / lengths * (clean - (units * clean).sum(1, keepdims=True) * units)
        kernels.group_dots(v, pulls[:-1] + pulls[-1], groups, result)
        return result * relevance * (1 - relevance)

    return slope


def fit_class(
    episode: Episode, loss: Callable[[Episode], Slope], settings: RelevanceSettings, seed: int
) -> Tensor:
    """Train the GCN on one class, and return its web rows' relevance.

    `loss` makes the gradient function for the episode, as `binary_slope` does. The result matches
    that of `gcn.fit_relevance`.
    """
    web, count = episode.web, len(episode) + -len(episode) % kernels.STEP
    affinity = block_diagonal([episode.graph or Graph.empty(web)], [0], count).matrix()

    def with_neighbours(values: np.ndarray) -> np.ndarray:
        return values + (affinity @ torch.from_numpy(values)).numpy()

    inverse_degree = 1 / with_neighbours(web.new_ones(count).numpy())
    smoothed = _summed_with_neighbours(episode, affinity).numpy()
    smoothed *= inverse_degree[:, None]
    cuts, draws = _cuts(count, kernels.STEP), Draws(seed, torch.arange(count), web)
    flat = torch.cat([parameter.flatten() for parameter in draws.parameters()]).numpy()
    # `theta` is a view of `flat`, so it follows Adam's updates. flat[-1] is the output's bias.
    theta, hidden = flat[:-1].reshape(-1, HIDDEN), web.new_empty(count, HIDDEN).numpy()
    wide = web.new_empty(len(cuts) - 1, HIDDEN, smoothed.shape[1] - kernels.LINE).numpy()
    narrow = web.new_empty(len(cuts) - 1, 2, HIDDEN).numpy()
    column, of_logits = web.new_zeros(2, count).numpy()

    def relevance(masks: np.ndarray, step: int) -> Tensor:
        kernels.forward(smoothed, theta, masks, draws.chosen(step).numpy(), cuts, hidden, column)
        return torch.from_numpy(with_neighbours(column) * inverse_degree + flat[-1]).sigmoid_()

    match_threads()
    adam, slope, real = _Adam(flat), loss(episode), slice(len(episode))
    for step in range(settings.steps):
        of_logits[real] = slope(relevance(draws.masks.numpy(), step).numpy()[real])
        of_column = with_neighbours(of_logits * inverse_degree)
        kernels.backward(smoothed, hidden, of_column, cuts, wide, narrow)
        sums = np.vstack([wide.sum(0).T[: web.shape[1]], narrow.sum(0)])
        sums[:-1] *= KEPT * theta[-1]
        gradient = np.append(sums, of_logits.sum())
        adam.step(gradient + settings.weight_decay * flat, learning_rate(step, settings))
    return relevance(np.ones_like(draws.masks.numpy()), 0)[: len(web)]


def _summed_with_neighbours(episode: Episode, affinity: Tensor) -> Tensor:
    """Return (A + I) V, with its width padded to whole strips plus one cache line.

    Without the spare line, the row stride could map a whole column to one cache set.
    """
    web, width = episode.web.shape
    sums = episode.web.new_zeros(len(affinity), width + -width % kernels.STRIP + kernels.LINE)
    # A large class goes a few columns at a time, so that it is not held a third time.
    for columns in row_tiles(width, len(affinity) // 4):
        block = episode.web[:, columns]
        rows = block.new_zeros(len(affinity), block.shape[1])
        rows[:web], rows[web : len(episode)] = block, episode.clean[:, columns]
        sums[:, :width][:, columns] = torch.addmm(rows, affinity, rows)
    return sums


class _Adam:
    def __init__(self, parameters: np.ndarray) -> None:
        self._parameters, self._steps = parameters, 0
        self._mean, self._square = np.zeros_like(parameters), np.zeros_like(parameters)

    def step(self, gradient: np.ndarray, rate: float) -> None:
        self._steps += 1
        self._mean += (1 - _BETA1) * (gradient - self._mean)
        self._square += (1 - _BETA2) * (gradient * gradient - self._square)
        scale = np.sqrt(self._square / (1 - _BETA2**self._steps)) + _EPSILON
        self._parameters -= rate / (1 - _BETA1**self._steps) * self._mean / scale


def _cuts(rows: int, step: int = 1) -> np.ndarray:
    """Return the bounds of the chunks of rows that threads take, as multiples of `step`.

    The number of chunks is a power of two, so that the usual thread counts share them evenly.
    """
    chunks = min(_MAX_CHUNKS, 2 << (rows // (4 * _CHUNK_ROWS)).bit_length())
    return np.arange(chunks + 1) * rows // (chunks * step) * step
