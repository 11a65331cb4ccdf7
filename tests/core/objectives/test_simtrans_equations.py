import numpy as np
import pytest
import torch

from weakshot.core.models.classifier import ClassifierHead, Network
from weakshot.core.models.simnet import SimNetHead
from weakshot.core.models.simnet_reference import ConcatenatingHead
from weakshot.core.objectives.base import Batch
from weakshot.core.objectives.classification import Classification
from weakshot.core.objectives.losses import class_balance, graph_regulariser
from weakshot.core.ops import tiles
from weakshot.core.scoring import simtrans
from weakshot.core.scoring.simtrans import mean_similarity, unit_mean, weight_to_score
from weakshot.core.settings import SimTransSettings, TrainSettings
from weakshot.core.world import World


@pytest.fixture
def head():
    head = SimNetHead(torch.zeros(6), 21).double()
    torch.nn.init.normal_(head.out.weight)
    head(torch.randn(50, 6).double())
    return head.eval()


@pytest.mark.parametrize("count", [1, 2, 45])
def test_eq_1_in_tiles(head, count, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_VALUES", 200)
    x = torch.randn(count, 6).double()
    s = ConcatenatingHead(head)(x).sigmoid()
    torch.testing.assert_close(mean_similarity(head, x, None), ((s + s.T) / 2).mean(1))


def test_eq_1_on_a_sample_of_columns_is_within_its_bound(head, monkeypatch):
    x = torch.randn(1500, 6).double()
    exact = mean_similarity(head, x, None)
    monkeypatch.setattr(simtrans, "EXACT_CLASS_SIZE", 1000)
    monkeypatch.setattr(simtrans, "SAMPLED_COLUMNS", 400)
    error = mean_similarity(head, x, np.random.default_rng(0)) - exact
    assert 0 < error.square().mean().sqrt() < 0.5 / 400**0.5


def test_weights_have_unit_mean_and_scores_keep_their_order():
    weights = unit_mean(torch.tensor([0.0, 0.1, 0.2, 0.5]))
    assert weights.tolist() == pytest.approx([0, 0.5, 1, 2.5])
    assert weight_to_score(weights.numpy()) == pytest.approx([0, 1 / 3, 0.5, 5 / 7])
    assert unit_mean(torch.zeros(3)).tolist() == [1, 1, 1]


def test_eq_3_equals_the_sum_of_distances_even_far_from_the_origin():
    h, s = (torch.randn(9, 5) + 1000).requires_grad_(), torch.rand(9, 9)
    exact = (s * (h.double()[:, None] - h.double()).square().sum(2)).sum()
    ours = graph_regulariser(s[:4], h[:4], h) + graph_regulariser(s[4:], h[4:], h)
    torch.testing.assert_close(ours.double(), exact, rtol=1e-5, atol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(v, h) for v in (ours, exact)), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("unit", [False, True])
def test_eq_4(head, unit):
    classifier = Network(None, ClassifierHead(6, 3)).double()
    torch.nn.init.normal_(classifier.head.linear.weight)
    h, stored, weights = (torch.rand(size).double() for size in ((8, 6), (8, 6), (8,)))
    labels = torch.arange(8) % 3
    batch = Batch(h, labels, torch.arange(8), {"weights": weights, "simnet_features": stored})
    objective = Classification(
        classifier,
        TrainSettings(),
        Network(None, head),
        SimTransSettings(alpha=0.7, unit_features=unit),
    )
    (phase,) = objective.phases(0, {"train": batch}, World())
    eq_2 = -(weights * classifier.head(h).log_softmax(1)[range(8), labels]).mean()
    h = (h - h.mean(0)) / (h - h.mean(0)).norm(dim=1, keepdim=True) if unit else h
    eq_3 = (ConcatenatingHead(head)(stored).sigmoid() * (h[:, None] - h).square().sum(2)).mean()
    torch.testing.assert_close(phase.loss, eq_2 + 0.7 * eq_3)


def test_class_balance_gives_every_class_the_same_total():
    assert class_balance(torch.tensor([0, 0, 0, 2]), torch.ones(4)).tolist() == pytest.approx(
        [2 / 3] * 3 + [2]
    )
