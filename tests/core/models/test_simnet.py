import copy

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.utils._python_dispatch import TorchDispatchMode

from weakshot.core.models.classifier import Network
from weakshot.core.models.simnet import Discriminator, Factors, SimNetHead
from weakshot.core.models.simnet_reference import ConcatenatingHead
from weakshot.core.objectives.base import Batch
from weakshot.core.objectives.losses import domain_loss
from weakshot.core.objectives.similarity import Similarity
from weakshot.core.ops import matmul, tiles
from weakshot.core.ops.matmul import linear
from weakshot.core.settings import SimNetSettings
from weakshot.core.world import World

EXACT = {"rtol": 0, "atol": 1e-11}


def make_head(width=7, hidden=19):
    head = SimNetHead(torch.randn(width), hidden).double()
    torch.nn.init.normal_(head.norm.weight)
    torch.nn.init.normal_(head.norm.bias)
    return head


def assert_same_gradients(head, literal):
    joined = torch.cat([head.first.weight.grad, head.second.weight.grad], dim=1)
    torch.testing.assert_close(joined, literal.weight.grad, **EXACT)
    for part in ("norm", "out"):
        ours, theirs = ([p.grad for p in getattr(m, part).parameters()] for m in (head, literal))
        torch.testing.assert_close(ours, theirs, **EXACT)


@pytest.mark.parametrize("size", [2, 13, 67])
@pytest.mark.parametrize("training", [True, False])
def test_the_folded_head_equals_the_concatenation(size, training, device):
    head = make_head().to(device)
    for _ in range(10):
        head(torch.randn(9, 7).double().to(device))
    literal = ConcatenatingHead(head.train(training))
    x = torch.randn(size, 7).double().to(device)
    g = torch.randn(size, size).double().to(device)
    ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
    logits, wanted = head(ours), literal(theirs)
    logits.backward(g)
    wanted.backward(g)
    torch.testing.assert_close((logits, ours.grad), (wanted, theirs.grad), **EXACT)
    assert_same_gradients(head, literal)
    torch.testing.assert_close(head.norm.state_dict(), literal.norm.state_dict(), **EXACT)


def test_one_training_batch_sets_the_stored_statistics():
    head, x = make_head(), torch.randn(200, 7).double()
    in_training = head(x)
    torch.testing.assert_close(head.eval()(x), in_training, rtol=0, atol=1e-3)


def test_the_distance_start_is_a_symmetric_metric():
    head = SimNetHead(torch.zeros(16), 64)
    head.start_as_distance()
    logits = head(torch.randn(30, 16))
    torch.testing.assert_close(logits, logits.T, rtol=0, atol=1e-4)
    assert torch.equal(logits.argmax(1), torch.arange(30))


def batches(size, width):
    labels, rows = torch.arange(size) % 3, torch.arange(size)
    base, novel = torch.randn(size, width).double(), torch.randn(size, width).double() + 1
    return {"base": Batch(base, labels, rows), "novel": Batch(novel, labels, rows)}


@pytest.mark.parametrize("tile_values", [1 << 23, 40])
def test_both_adversarial_phases_follow_the_appendix(tile_values, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_VALUES", tile_values)
    head, data = make_head(), batches(11, 7)
    settings = SimNetSettings(hidden=19, adversarial_pairs="all", beta=0.3)
    objective = Similarity(Network(None, head), settings, 0).double()
    literal, critic = ConcatenatingHead(head), copy.deepcopy(objective.discriminator)
    base, novel = literal.relations(data["base"].inputs, data["novel"].inputs)
    ones = torch.ones(121).double()
    l_d = bce(critic(base), ones) + bce(critic(novel), 0 * ones)
    same = data["base"].labels[:, None] == data["base"].labels
    l_g = bce(literal.out(base).view(11, 11), same.double()) - 0.3 * l_d

    phases = objective.phases(0, data, World())
    first = next(phases)
    first.loss.backward()
    gradients = [p.grad.clone() for p in objective.discriminator.parameters()]
    wanted = torch.autograd.grad(l_d, list(critic.parameters()), retain_graph=True)
    torch.testing.assert_close((first.loss, gradients), (l_d, wanted), **EXACT)
    assert first.module == "discriminator"
    assert all(p.grad is None for p in head.parameters())

    second = next(phases)
    second.loss.backward()
    l_g.backward()
    torch.testing.assert_close(second.loss, l_g, **EXACT)
    assert_same_gradients(head, literal)
    torch.testing.assert_close([p.grad for p in objective.discriminator.parameters()], gradients)
    assert next(phases, None) is None
    assert all(p.requires_grad for p in objective.parameters())


def test_sampled_pairs_estimate_the_all_pairs_loss():
    head, data = make_head(), batches(20, 7)
    sampled = Similarity(
        Network(None, head), SimNetSettings(hidden=19, adversarial_pairs=50), 0
    ).double()
    whole = copy.deepcopy(sampled)
    whole.settings = SimNetSettings(hidden=19, adversarial_pairs="all")
    losses = torch.stack([next(sampled.phases(step, data, World())).loss for step in range(100)])
    assert losses.std() > 0
    assert abs(losses.mean() - next(whole.phases(0, data, World())).loss) < 0.4 * losses.std()


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for item in result if isinstance(result, tuple | list) else [result]:
            self.values = max(self.values, item.numel() if torch.is_tensor(item) else 0)
        return result


def test_a_step_makes_no_tensor_with_three_large_sides():
    objective = Similarity(Network(None, make_head(32, 48)), SimNetSettings(hidden=48), 0).double()
    data = batches(150, 32)
    with LargestTensor() as largest:
        for phase in objective.phases(0, data, World()):
            phase.loss.backward()
    assert largest.values == 150 * 150


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 5, 3), (33, 17, 65)])
def test_the_onednn_linear_layer(shape, monkeypatch):
    monkeypatch.setattr(matmul, "_ONEDNN", matmul.BOTH_LIBRARIES)
    monkeypatch.setattr(matmul, "_MIN_ONEDNN_PRODUCTS", 1)
    rows, width, hidden = shape
    x = torch.randn(rows, 2 * width)[:, ::2].requires_grad_()
    weight = torch.randn(hidden, width, requires_grad=True)
    results = [
        (y, *torch.autograd.grad(y.sum() + y.square().sum(), (x, weight)))
        for y in (linear(x, weight), x.double() @ weight.double().T)
    ]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-3, check_dtype=False)
    (only_sum,) = torch.autograd.grad(linear(x, weight).sum(), weight)
    torch.testing.assert_close(only_sum, x.sum(0).expand(hidden, width))


def test_a_few_pairs_at_a_time_give_the_domain_loss_of_all_pairs():
    torch.manual_seed(0)
    discriminator = Discriminator(19).double()
    factors = Factors(*(torch.randn(7, 19).double().requires_grad_() for _ in range(2)))

    def results(size):
        parts = torch.arange(49).split(size)
        loss = sum(domain_loss(discriminator, factors, part, is_base=True) for part in parts)
        return loss, *torch.autograd.grad(loss, [*factors, *discriminator.parameters()])

    torch.testing.assert_close(results(5), results(49))


def test_bfloat16_products_stay_near_float32(device):
    head, x = SimNetHead(torch.zeros(64), 256).to(device), torch.randn(40, 64, device=device)
    head.start_as_distance()
    results = []
    for head.in_bfloat16 in (False, True):
        logits = head(x)
        results.append((logits, *torch.autograd.grad(logits.sigmoid().sum(), head.first.weight)))
    for exact, rounded in zip(*results, strict=True):
        assert rounded.dtype == torch.float32
        assert 0 < (rounded - exact).norm() < 0.05 * exact.norm()
