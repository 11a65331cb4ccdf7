"""Accuracy of the classifier, and precision and recall of SimNet, all in percent."""

import numpy as np
import torch
from torch import Tensor


def label_ranks(logits: Tensor, labels: Tensor) -> Tensor:
    """How many classes come before the right one: [B, C], [B] -> [B]. Ties go as in argmax."""
    right = logits.gather(1, labels[:, None])
    earlier = torch.arange(logits.shape[1], device=logits.device) < labels[:, None]
    return (~(logits <= right) | ((logits == right) & earlier)).sum(1)


def top_k(ranks: np.ndarray, k: int) -> float:
    return 100 * int(np.sum(ranks < k)) / len(ranks)


def wilson_interval(hits: int, count: int, z: float = 1.96) -> tuple[float, float]:
    """Where an accuracy lies, at 95% by default."""
    middle, reach = hits + z**2 / 2, z * (hits * (count - hits) / count + z**2 / 4) ** 0.5
    return max(0, 100 * (middle - reach) / (count + z**2)), min(
        100, 100 * (middle + reach) / (count + z**2)
    )


def pair_counts(logits: Tensor, labels: Tensor, images: Tensor) -> Tensor:
    """Pairs by [truly similar, called similar]: [M, M], [M], [M] -> [2, 2].

    An image paired with itself is not counted.
    """
    cells = 2 * (labels[:, None] == labels) + (logits > 0)
    return torch.bincount(cells[images[:, None] != images], minlength=4).view(2, 2)


def pair_metrics(counts: Tensor) -> dict[str, dict[str, float]]:
    """Precision, recall and F1 of both kinds of pair, as in the paper's Table 3."""
    metrics = {}
    for index, kind in ((1, "similar"), (0, "dissimilar")):
        hits, called, true = (
            int(value)
            for value in (counts[index, index], counts[:, index].sum(), counts[index].sum())
        )
        metrics[kind] = {
            "precision": 100 * hits / max(1, called),
            "recall": 100 * hits / max(1, true),
            "f1": 200 * hits / max(1, called + true),
        }
    return metrics
