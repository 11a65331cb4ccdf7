import numpy as np
import pytest
import torch

from weakshot.core.objectives.metrics import (
    calibration_error,
    label_ranks,
    pair_counts,
    pair_metrics,
    top_k,
)


def test_the_calibration_error_weighs_each_bins_gap_by_its_images():
    confidence, hits = np.array([1, 0.96, 0.5, 0.5, 0.5]), np.array([1, 0, 1, 1, 0], bool)
    assert calibration_error(confidence, hits) == pytest.approx((0.96 + 0.5) / 5)


def test_ranks_break_ties_as_argmax_does():
    logits = torch.tensor([[1.0, 3, 2], [5, 5, 5], [5, 5, 5], [0, 1, 2]])
    ranks = label_ranks(logits, torch.tensor([2, 0, 1, 0]))
    assert ranks.tolist() == [1, 0, 1, 2]
    assert (top_k(ranks.numpy(), 1), top_k(ranks.numpy(), 2)) == (25, 75)


def test_nan_logits_are_never_right():
    assert label_ranks(torch.full((1, 3), torch.nan), torch.tensor([0])).item() > 0


def test_pair_metrics_leave_out_an_image_paired_with_itself():
    logits = torch.tensor([[9.0, 1, 1], [-1, 9, 1], [-1, -1, 9]])
    counts = pair_counts(logits, torch.tensor([0, 0, 1]), torch.arange(3))
    assert counts.tolist() == [[2, 2], [1, 1]]
    metrics = pair_metrics(counts)
    assert metrics["similar"] == pytest.approx({"precision": 100 / 3, "recall": 50, "f1": 40})
    assert metrics["dissimilar"] == pytest.approx(
        {"precision": 200 / 3, "recall": 50, "f1": 400 / 7}
    )
