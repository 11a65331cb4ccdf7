from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, normalize, one_hot

from weakshot.core.ops.graphs.search import search
from weakshot.core.scoring.auto import components, noise
from weakshot.core.scoring.auto.components import Components, Priors, Responsibilities
from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.decisions import AMBIGUOUS, OK, Beliefs, decide
from weakshot.core.scoring.auto.evidence.base import Sample
from weakshot.core.scoring.auto.evidence.closeness import closeness
from weakshot.core.scoring.auto.evidence.probe import Probe
from weakshot.core.scoring.auto.noise import NoiseModel, Posterior
from weakshot.core.scoring.auto.rows import FOLDS, UNKNOWN, Labelling

CLASSES, CLUSTERS, WIDTH, ROWS = 14, 3, 12, 400
COUNT = 2 * CLASSES + CLUSTERS


def labelling(labels, classes=CLASSES, groups=None, web=None):
    rows = len(labels)
    groups = torch.arange(rows) if groups is None else groups
    known, silent = torch.full((rows,), UNKNOWN), torch.zeros(rows, dtype=torch.bool)
    return Labelling(classes, web or rows, labels, known, silent, groups)


@pytest.fixture
def points():
    labels = torch.arange(ROWS) % CLASSES
    x = normalize(torch.randn(CLASSES, WIDTH)[labels] + 0.5 * torch.randn(ROWS, WIDTH))
    parts = torch.stack([labels, 2 * CLASSES + torch.randint(CLUSTERS, (ROWS,))], 1)
    weights = torch.rand(ROWS, 2).softmax(1)
    return x, labels, torch.arange(ROWS) % FOLDS, parts, weights


def fitted(x, folds, parts, weights):
    axes = torch.eye(WIDTH)
    (sums,) = components.sums_by_fold(axes.to(x), COUNT, x, folds, parts, weights)
    (scatter,) = components.scatter_by_fold(axes.to(x), x, folds, x.new_ones(len(x)))
    return Components.fit(axes, (sums.sum(0) - sums).cpu(), (scatter.sum(0) - scatter).cpu())


def test_cosines_equal_a_literal_fit_on_the_other_folds(points, device):
    x, _, folds, parts, weights = points
    on = [part.to(device) for part in (x, folds, parts, weights)]
    got = fitted(*on).to(device).cosines(*on[:2]).cpu()
    for fold in range(FOLDS):
        rows, shares = x[folds != fold].double(), (one_hot(parts) * weights[..., None]).sum(1)
        shares = shares[folds != fold].double()
        used = shares.sum(0) > 0
        means = (shares.T @ rows / shares.sum(0)[:, None])[used]
        gaps = rows[:, None] - means
        within = torch.einsum("nm,nma,nmb->ab", shares[:, used], gaps, gaps) / len(rows)
        within += CONSTANTS.shrinkage * within.trace() / WIDTH * torch.eye(WIDTH)
        values, vectors = torch.linalg.eigh(within)
        whitened, theirs = (
            normalize(v @ vectors / values.sqrt()) for v in (x[folds == fold].double(), means)
        )
        assert got[folds == fold][:, used].numpy() == pytest.approx(
            (whitened @ theirs.T).numpy(), abs=1e-4
        )


def test_the_labels_of_any_row_have_a_total_probability_of_one(points, monkeypatch):
    monkeypatch.setattr(noise, "CONSTANTS", replace(CONSTANTS, destinations=4))
    monkeypatch.setattr(components, "CONSTANTS", replace(CONSTANTS, candidates=CLASSES))
    x, labels, folds, parts, weights = points
    model = fitted(x, folds, parts, weights)
    priors = Priors.of(torch.rand(COUNT) * 9, model.means[0], CLASSES, None)
    evidence = model.compare(priors, 15.0, x, folds, labels)
    errors = NoiseModel(labelling(labels), model.means[0, :CLASSES], evidence, CLUSTERS)
    for value in errors._values.values():
        value.data += 0.3 * torch.randn_like(value)
    total = 0
    for label in range(CLASSES):
        compared = model.compare(priors, 15.0, x, folds, torch.full_like(labels, label))
        truth, given = errors._factors(compared, errors._to_labels(compared), priors, 0.5)
        total += (truth * given).sum(1).detach()
    assert total.numpy() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(("destinations", "pair"), [(4, 0.0), (24, 0.0), (24, -9.0)])
def test_some_other_class_flips_as_the_classes_that_are_no_candidates_do(
    points, monkeypatch, destinations, pair
):
    monkeypatch.setattr(noise, "CONSTANTS", replace(CONSTANTS, destinations=destinations))
    x, labels, folds, parts, weights = points
    model = fitted(x, folds, parts, weights)
    priors = Priors.of(torch.rand(COUNT) * 9, model.means[0], CLASSES, None)
    evidence = model.compare(priors, 15.0, x, folds, labels)
    uneven = labelling(torch.cat([labels, labels % 3]))
    twice = evidence.rows(torch.arange(2 * ROWS) % ROWS)
    errors = NoiseModel(uneven, model.means[0, :CLASSES], twice, CLUSTERS)
    for value in errors._values.values():
        value.data += 0.3 * torch.randn_like(value)
    errors._values["pair"].data += pair
    with torch.no_grad():
        got = errors._factors(evidence, errors._to_labels(evidence), priors, 0.5)[1][:, -2]
        (rates, pulls, _), sizes = errors._flips(), errors._sizes
    flips = (1 - torch.eye(CLASSES).double()).scatter(1, errors._near, pulls) * sizes
    flips = rates[:, None] * normalize(flips, p=1)
    rest = normalize(sizes.repeat(ROWS, 1).scatter(1, evidence.classes.long(), 0), p=1)
    assert got.numpy() == pytest.approx((rest * flips.T[labels]).sum(1).numpy(), rel=1e-6)


def test_the_probe_sharpens_a_folds_classes_from_the_other_folds_alone(points):
    x, labels, folds, parts, weights = points
    model, shares = fitted(x, folds, parts, weights), Responsibilities(parts, weights)
    moved = Probe().sharpen(model, Sample(x, folds, shares), CLASSES, 3.0)
    before, after = (
        cross_entropy(3 * fitted_model.cosines(x, folds)[:, :CLASSES], labels)
        for fitted_model in (model, moved)
    )
    assert after < 0.8 * before
    spoilt = torch.where(folds[:, None] == 0, -x, x)
    assert torch.equal(
        Probe().sharpen(model, Sample(spoilt, folds, shares), CLASSES, 3.0).means[0], moved.means[0]
    )


def test_folds_spread_each_class_and_keep_copies_together():
    groups = torch.arange(60)
    groups[[7, 31, 59]] = 7
    folds = labelling(torch.arange(60) // 20, 3, groups, web=55).folds(np.random.default_rng(0))
    assert len(set(folds[[7, 31, 59]].tolist())) == 1
    assert sorted(folds[55:].tolist()) == list(range(FOLDS))
    assert all(folds[at : at + 20].bincount().max() <= 5 for at in (0, 20, 40))


def test_a_held_out_shot_is_as_close_as_a_right_web_image(device):
    centres = torch.randn(2, 32)
    web, clean = (
        normalize(centres[k] + torch.randn(len(k), 32)).to(device)
        for k in (torch.arange(400) % 2, [0] * 20)
    )
    unmarked = torch.zeros(400, dtype=torch.bool, device=device)
    values = closeness(web, search(web, 10), clean, unmarked)
    right, wrong, shots = values[:400:2], values[1:400:2], values[400:]
    assert right.min() > wrong.max()
    assert abs(shots.mean() - right.mean()) < 0.05 * (right.mean() - wrong.mean())
    lone = closeness(web, search(web, 10), clean[:1], unmarked)
    assert lone.isnan().nonzero().tolist() == [[400]]


@pytest.mark.parametrize(("others", "flagged"), [(0.01, False), (0.45, True)])
def test_a_close_call_is_flagged_only_among_other_close_calls_and_is_not_trained_on(
    others, flagged
):
    labels, right = torch.arange(200) % 2, torch.full((200,), 0.99)
    right[:50], right[0] = others, 0.6
    meant = torch.stack([right, 1 - right], 1)
    found = Posterior(meant, 0 * meant, 0 * right)
    decided = decide(Beliefs.of(torch.stack([labels, 1 - labels], 1), found), labelling(labels, 2))
    assert (decided.issue[0] != OK, decided.weight[0]) == (flagged, 0 if flagged else 0.6)


def test_one_picture_under_two_labels_has_one_class():
    labels = torch.arange(24) % 2
    groups = torch.arange(24)
    groups[1], groups[3] = 0, 2
    right = torch.full((24,), 0.8)
    right[2], right[3] = 0.99, 0.6
    meant = torch.stack([right, 1 - right], 1)
    found = Posterior(meant, 0 * meant, 0 * right)
    decided = decide(
        Beliefs.of(torch.stack([labels, 1 - labels], 1), found), labelling(labels, 2, groups)
    )
    assert decided.issue[:3].tolist() == [AMBIGUOUS, AMBIGUOUS, OK]
    assert decided.score[:4].tolist() == pytest.approx(
        [4 / 9, 4 / 9, 99 / 101.5, 1.5 / 101.5], 1e-3
    )
    assert decided.suggested[:4].tolist() == [0, 1, 0, 0]


@pytest.mark.cuda
def test_a_chunk_takes_a_few_tiles_of_memory_however_many_classes(cuda, monkeypatch):
    classes, rows, tile = 1000, 4000, 1 << 17
    count, device = 2 * classes + CLUSTERS, cuda.device
    model = Components(torch.randn(FOLDS, 8, 8), normalize(torch.randn(FOLDS, count, 8), dim=2))
    priors = Priors.of(torch.rand(count), model.means[0], classes, None)
    x, folds = normalize(torch.randn(rows, 8)), torch.arange(rows) % FOLDS
    labels, shares = torch.randint(classes, (rows,)), torch.rand(rows, 1)

    def passes(x, folds, labels, shares):
        axes, near = torch.eye(8, device=x.device), Priors(*(p.to(x.device) for p in priors))
        sums = components.sums_by_fold(axes, count, x, folds, labels[:, None], shares)
        return [*sums, *model.to(x.device).compare(near, 15.0, x, folds, labels)]

    wanted = passes(x, folds, labels, shares)
    monkeypatch.setattr("weakshot.core.ops.tiles.CUDA_TILE_VALUES", tile)
    inputs = [tensor.to(device) for tensor in (x, folds, labels, shares)]
    passes(*inputs)  # cuBLAS allocates its workspace at first.
    torch.cuda.reset_peak_memory_stats()
    before, found = torch.cuda.memory_allocated(), passes(*inputs)
    assert torch.cuda.max_memory_allocated() - before < 4 * rows * count / 5
    torch.testing.assert_close([tensor.cpu() for tensor in found], wanted, atol=1e-3, rtol=1e-3)
