"""Accuracy of the classifier, and precision and recall of SimNet, all in percent.

Only the calibration error is a share of 1, as it is usually given.
"""

import numpy as np
import torch
from torch import Tensor


def label_ranks(logits: Tensor, labels: Tensor) -> Tensor:
    """Count the classes that outrank the right one: logits [B, C] and labels [B] -> [B].

    Rank 0 is a correct prediction. Ties go to the lower class, as in argmax.
    """
    right = logits.gather(1, labels[:, None])
    earlier = torch.arange(logits.shape[1], device=logits.device) < labels[:, None]
    # Unlike `>`, a negated `<=` is true for NaN, so NaN logits never count as a hit.
    return (~(logits <= right) | ((logits == right) & earlier)).sum(1)


def top_k(ranks: np.ndarray, k: int) -> float:
    """Return the top-k accuracy in percent, from the `label_ranks` of a data set."""
    return 100 * int(np.sum(ranks < k)) / len(ranks)


def calibration_error(confidence: np.ndarray, hits: np.ndarray, bins: int = 15) -> float:
    """Return the expected calibration error (ECE) of the top label, over bins of equal width.

    `confidence` [N] is the probability of each top label, and `hits` [N] whether it is right.
    """
    positions = np.minimum(confidence * bins, bins - 1).astype(int)
    return float(np.abs(np.bincount(positions, confidence - hits)).sum() / len(hits))


def wilson_interval(hits: int, count: int, z: float = 1.96) -> tuple[float, float]:
    """Return the Wilson score interval of an accuracy, in percent. The default is 95%."""
    middle, reach = hits + z**2 / 2, z * (hits * (count - hits) / count + z**2 / 4) ** 0.5
    return max(0, 100 * (middle - reach) / (count + z**2)), min(
        100, 100 * (middle + reach) / (count + z**2)
    )


def pair_counts(logits: Tensor, labels: Tensor, images: Tensor) -> Tensor:
    """Return the confusion matrix [2, 2] of a batch's pairs, as [same class, predicted same].

    `logits` is [M, M] and `labels` is [M]. `images` [M] identifies each image, so that one paired
    with itself, or with a repeat of itself, is not counted.
    """
    cells = 2 * (labels[:, None] == labels) + (logits > 0)
    return torch.bincount(cells[images[:, None] != images], minlength=4).view(2, 2)


def pair_metrics(counts: Tensor) -> dict[str, dict[str, float]]:
    """Turn `pair_counts` into precision, recall and F1, as in SimTrans's Table 3."""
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
