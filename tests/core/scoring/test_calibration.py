import pytest
import torch

from weakshot.core.models.calibration import Calibration
from weakshot.core.models.classifier import ClassifierHead
from weakshot.core.scoring.calibration import (
    Refit,
    Sample,
    fit_calibration,
    fit_temperature,
    out_of_fold_logits,
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def drawn(temperature, noise=0.0, count=4000):
    """Logits, and labels drawn from them at that temperature, of which a share is random."""
    logits = 3 * torch.randn(count, 5)
    labels = (logits / temperature).softmax(1).multinomial(1)[:, 0]
    return logits, torch.where(torch.rand(count) < noise, torch.randint(5, (count,)), labels)


def temperature_of(logits, labels, *, noisy=False, verified=0):
    count = len(labels)
    is_verified = torch.arange(count) < verified
    return fit_temperature(logits, labels, torch.ones(count), is_verified, noisy=noisy)


@pytest.mark.parametrize("temperature", [0.5, 2])
def test_the_temperature_of_the_labels_is_recovered(temperature):
    assert temperature_of(*drawn(temperature)) == pytest.approx(temperature, rel=0.06)


def test_random_labels_do_not_pass_for_mistakes_where_noise_is_allowed():
    logits, labels = drawn(0.5, noise=0.3)
    assert temperature_of(logits, labels, noisy=True) == pytest.approx(0.5, rel=0.15)
    assert temperature_of(logits, labels) > 1.5


def test_a_few_right_answers_do_not_make_a_head_certain():
    logits, labels = torch.eye(2).repeat(9, 1), torch.arange(2).repeat(9)
    # Platt's target for 18 right answers of two classes is 1 - 1 / 40.
    confidence = (logits / temperature_of(logits, labels)).softmax(1)[0, 0]
    assert float(confidence) == pytest.approx(0.975, abs=1e-3)


def test_verified_labels_outweigh_many_more_of_the_others():
    logits, labels = map(torch.cat, zip(drawn(2, count=400), drawn(0.5), strict=True))
    assert temperature_of(logits, labels) < 0.9
    assert temperature_of(logits, labels, verified=400) > 1.5


def trained(features, labels, groups=None):
    """A prototype head, and the sample of all its rows."""
    count = len(labels)
    ones, yes = torch.ones(count), torch.ones(count, dtype=torch.bool)
    width = features.shape[1]
    head = ClassifierHead(width, int(labels.max()) + 1, torch.zeros(width), cosine=True)
    head.start_from_prototypes([(features, labels, ones)])
    groups = torch.arange(count) if groups is None else groups
    return head, Sample(features, labels, labels, ones, groups, ~yes, ~yes, yes, yes, ones)


def test_a_head_that_only_memorised_is_at_chance_out_of_fold_even_with_copies():
    features, labels = torch.randn(100, 512).repeat(2, 1), torch.arange(200) % 4
    head, sample = trained(features, labels, torch.arange(200) % 100)
    refit = Refit(100, 2e-3, balanced=True)
    assert head(features).argmax(1).equal(labels)
    assert (out_of_fold_logits(head, sample, refit, 0).argmax(1) == labels).float().mean() < 0.4
    assert fit_calibration(head, sample, refit, noisy=False).temperature > 1.5
    assert fit_calibration(head, sample, None, noisy=False).temperature == 1


def test_a_class_of_one_image_keeps_the_heads_own_logits():
    features, labels = torch.randn(21, 8), torch.tensor([0, 1] * 10 + [2])
    head, sample = trained(features, labels)
    logits = out_of_fold_logits(head, sample, Refit(0, 0, balanced=True), 0)
    torch.testing.assert_close(logits[-1], head(features)[-1])


def test_the_signs_skip_a_catch_all_and_count_only_a_lead_of_the_outliers():
    owners, named = torch.tensor([0, 0, 0, 0, 1, -1]), torch.tensor([True, True, False])
    calibration = Calibration(torch.zeros(2), torch.zeros(6, 2), owners, named)
    cosines = torch.tensor([[0.9, 0.6, 0.3, 0.1, 0.2, 0.5]]).repeat(2, 1)
    signs = calibration.signs(cosines, torch.tensor([[4.0, 1, 9], [1, 3, 0]]))
    torch.testing.assert_close(signs, torch.tensor([[-4, -0.6, 0], [-3, -0.2, 0.3]]))
