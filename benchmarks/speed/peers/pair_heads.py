"""SimNet without the factoring or the fused kernel, written for speed."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from weakshot.benchmarks.harness.timing import Bench
from weakshot.core.models.simnet import SimNetHead
from weakshot.core.models.simnet_reference import ConcatenatingHead
from weakshot.core.objectives.base import Batch, frozen
from weakshot.core.objectives.similarity import Similarity
from weakshot.core.ops.matmul import linear

TILE_PAIRS = {"cpu": 2048, "cuda": 65_536}
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, ...]]
"""From a, b, w and the logits' gradient to the logits and the gradients of a, b and w."""


class TiledConcatenation:
    """SimNet's head on concatenated pairs, a tile of rows at a time.

    It uses BatchNorm's stored statistics. Those of the batch would cost it a second pass.
    """

    def __init__(self, head: SimNetHead) -> None:
        self._head, self._mixed = ConcatenatingHead(head, linear), head.in_bfloat16

    def __call__(self, features: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        """Map features [M, D] and the logits' gradient [M, M] to logits and feature gradients."""
        head, logits, kind = self._head, torch.empty_like(g), g.device.type
        units = head.unit(features)
        x, step = units.detach().requires_grad_(), max(1, TILE_PAIRS[kind] // len(g))
        for first in range(0, len(g), step):
            rows = slice(first, first + step)
            with torch.autocast(kind, torch.bfloat16, enabled=self._mixed):
                cast = x.bfloat16() if self._mixed else x
                pairs = torch.cat(torch.broadcast_tensors(cast[rows, None], cast[None]), dim=2)
                hidden = head.norm(linear(pairs.flatten(0, 1), head.weight)).relu_()
                tile = head.out(hidden).view(-1, len(g)).float()
            tile.backward(g[rows])
            logits[rows] = tile.detach()
        head.zero_grad()
        return logits, torch.autograd.grad(units, features, x.grad)[0]


class AdversarialStep:
    """The paper's step on all pairs of both domains. It takes over the objective's weights."""

    def __init__(self, objective: Similarity) -> None:
        assert objective.discriminator is not None
        self._head = ConcatenatingHead(objective.simnet.head, linear)
        self._judge, self._beta = objective.discriminator, objective.settings.beta
        rates = {"lr": objective.settings.lr, "weight_decay": objective.settings.weight_decay}
        self._optimizers: dict[torch.nn.Module, torch.optim.Optimizer] = {
            module: torch.optim.AdamW(module.parameters(), **rates, fused=True)  # type: ignore[arg-type]
            for module in (self._head, self._judge)
        }

    def __call__(self, base: Batch, novel: Batch) -> tuple[Tensor, Tensor]:
        mixed = torch.autocast(base.rows.device.type, torch.bfloat16, self._judge.in_bfloat16)
        with mixed:
            relations = self._head.relations(base.inputs, novel.inputs)
            told_apart = self._domain_loss(*(relation.detach() for relation in relations))
        self._update(self._judge, told_apart)
        same = (base.labels[:, None] == base.labels).flatten().float()
        with frozen(self._judge), mixed:
            loss = binary_cross_entropy_with_logits(self._head.out(relations[0])[:, 0], same)
            loss = loss - self._beta * self._domain_loss(*relations)
        self._update(self._head, loss)
        return told_apart.detach(), loss.detach()

    def _domain_loss(self, base: Tensor, novel: Tensor) -> Tensor:
        return softplus(-self._judge(base)).mean() + softplus(self._judge(novel)).mean()

    def _update(self, module: torch.nn.Module, loss: Tensor) -> None:
        loss.backward()
        self._optimizers[module].step()
        module.zero_grad()


def by_autograd(forward: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Kernel:
    """Make a `Kernel` of a function from a [M, H], b [M, H] and w [H] to logits [M, M]."""

    def both_ways(a: Tensor, b: Tensor, w: Tensor, g: Tensor) -> tuple[Tensor, ...]:
        inputs = [tensor.detach().requires_grad_() for tensor in (a, b, w)]
        logits = forward(*inputs)
        return logits.detach(), *torch.autograd.grad(logits, inputs, g)

    return both_ways


def kernels(bench: Bench) -> dict[str, Kernel]:
    """The peers of `pair_logits`. Compiling takes most of a minute, so toy sizes do without."""
    compiled = torch.compile(fullgraph=True, dynamic=False, disable=bench.quick)
    peers = {
        "torch.compile": by_autograd(compiled(_factored)),
        "torch.compile, with our backward formulas": compiled(_factored_both_ways),
    }
    return peers | ({"KeOps": _keops} if bench.has("pykeops", "KeOps as the kernel's peer") else {})


def _factored(a: Tensor, b: Tensor, w: Tensor) -> Tensor:
    return ((a[:, None] + b).relu() * w).sum(2)  # A sum is fused, and a matrix product is not.


def _factored_both_ways(a: Tensor, b: Tensor, w: Tensor, g: Tensor) -> tuple[Tensor, ...]:
    # Each sum spells out its own mask, so that the compiler has none to store.
    p = torch.where(a[:, None] > -b, g[..., None], 0).sum(1)
    q = torch.where(b[:, None] > -a, g.T[..., None], 0).sum(1)
    return _with_gradients(_factored(a, b, w), a, b, w, p, q)


def _keops(a: Tensor, b: Tensor, w: Tensor, g: Tensor) -> tuple[Tensor, ...]:
    """KeOps reduces over one index of two, so the third is a batch dimension."""
    from pykeops.torch import LazyTensor

    def side(mine: Tensor, other: Tensor, slopes: Tensor) -> Tensor:
        sums = LazyTensor(mine[:, None, None]) + LazyTensor(other[None, None])
        return (sums.step() * LazyTensor(slopes[:, None, :, None].contiguous())).sum(dim=2)[:, 0]

    sums = LazyTensor(a[:, None, None]) + LazyTensor(b[None, :, None])
    logits = (sums.relu() | LazyTensor(w[None, None, None])).sum(dim=2)[..., 0]
    return _with_gradients(logits, a, b, w, side(a, b, g), side(b, a, g.T))


def _with_gradients(
    logits: Tensor, a: Tensor, b: Tensor, w: Tensor, p: Tensor, q: Tensor
) -> tuple[Tensor, ...]:
    return logits, p * w, q * w, (a * p).sum(0) + (b * q).sum(0)
