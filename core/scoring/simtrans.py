"""SimTrans's scorer: an image that resembles few others of its class is probably wrong."""

import numpy as np
import torch
from torch import Tensor

from weakshot.core.models.simnet import SimNetHead
from weakshot.core.ops.tiles import row_tiles

EXACT_CLASS_SIZE = 8192
"""Up to here all pairs cost no more than sampling, which scores each sampled pair both ways."""
SAMPLED_COLUMNS = 4096
"""A larger class is compared with a sample, for a standard error below 0.5 / √4096 = 0.008."""


@torch.no_grad()
def mean_similarity(head: SimNetHead, features: Tensor, rng: np.random.Generator) -> Tensor:
    """Return each image's mean similarity to its class: w_i = mean_j (s_ij + s_ji) / 2 (Eq. 1).

    `features` [N, D] are those of one class, and the result is [N]. `rng` draws the sample that a
    class larger than EXACT_CLASS_SIZE is compared with.
    """
    count = len(features)
    means = features.new_zeros(count)
    if count <= EXACT_CLASS_SIZE:
        a, b = head.factors(features)[0]
        for rows in row_tiles(count, count):
            similarity = head.logits(a[rows], b).sigmoid_()
            means[rows] += similarity.sum(1)
            means += similarity.sum(0)
        return means / (2 * count)
    sample = head.factors(features[rng.choice(count, SAMPLED_COLUMNS, replace=False)])[0]
    for rows in row_tiles(count, SAMPLED_COLUMNS):
        a, b = head.factors(features[rows])[0]
        means[rows] += head.logits(a, sample.b).sigmoid_().mean(1)
        means[rows] += head.logits(sample.a, b).sigmoid_().mean(0)
    return means / 2


def unit_mean(means: Tensor) -> Tensor:
    """Scale one class's `mean_similarity` [N] to mean 1, giving the weights w̄ of Eq. 2.

    They are all 1 if every similarity is 0.
    """
    floored = means.double().clamp_min(1e-30)
    return (floored / floored.mean()).float()


def weight_to_score(weights: np.ndarray) -> np.ndarray:
    """Map [0, ∞) onto [0, 1), keeping the order. A class's average weight scores 0.5."""
    return weights / (1 + weights)
