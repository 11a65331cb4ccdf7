"""SimNet's head and its discriminator (Chen et al. 2021, section 4.1), without the concatenation.

The head is concat(x_i, x_j) -> FC -> BatchNorm -> ReLU -> FC. The first FC splits into A_i + B_j.
Over all pairs of a batch its mean is mean(A) + mean(B) and its variance var(A) + var(B), so
BatchNorm folds into the two factors, and the relation feature of a pair is relu(a_i + b_j).
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from weakshot.core.models.classifier import UnitFeatures
from weakshot.core.ops.matmul import linear
from weakshot.core.ops.pairwise.op import pair_logits

# For `start_as_distance`: the logits lost for each unit of a pair's mean relation feature.
_DISTANCE_GAIN = 64
_MEAN_RELU = 0.4  # Of a standard normal variable, which is what BatchNorm makes of a pair.
_PRIOR_LOGIT = -2.2  # One pair in ten is similar.


class Factors(NamedTuple):
    """a and b, each [M, H]: image i as the first of a pair, and image j as the second."""

    a: Tensor
    b: Tensor

    def detach(self) -> "Factors":
        return Factors(self.a.detach(), self.b.detach())


class SimNetHead(nn.Module):
    """Gives the logit that two images show one class, for all pairs of a batch.

    `centre` [D] is the features' mean, and `hidden` is H, the width of a relation feature.
    """

    in_bfloat16 = False
    """Whether the first FC runs in bfloat16.

    In float32, a GPU spends longer on it than on all the pairs.
    """

    def __init__(self, centre: Tensor, hidden: int) -> None:
        super().__init__()
        self.unit = UnitFeatures(centre)
        # The first FC has no bias, which BatchNorm would cancel.
        self.first = nn.Linear(len(centre), hidden, bias=False)
        self.second = nn.Linear(len(centre), hidden, bias=False)
        self.norm = nn.BatchNorm1d(hidden)  # Holds the parameters and statistics; never called.
        self.out = nn.Linear(hidden, 1)

    @torch.no_grad()
    def start_as_distance(self) -> None:
        """Make the logit fall with the L1 distance between random projections of the two features.

        A head that starts as a metric needs fewer steps, and memorises the base classes less.
        """
        weight, half = self.first.weight, len(self.first.weight) // 2
        # Units come in opposite pairs, and relu(d) + relu(-d) = |d| for d = w · (x_i - x_j).
        weight[half : 2 * half] = -weight[:half]
        self.second.weight.copy_(-weight)
        self.out.weight.fill_(-_DISTANCE_GAIN / len(weight))
        self.out.bias.fill_(_DISTANCE_GAIN * _MEAN_RELU + _PRIOR_LOGIT)

    def factors(self, *domains: Tensor) -> list[Factors]:
        """Map the features [M, D] of each domain to its factors, with BatchNorm folded in.

        In training, the pairs within each domain are normalised together. Normalised apart, base
        and novel pairs would show the discriminator no gap.
        """
        product = partial(linear, in_bfloat16=self.in_bfloat16)
        raw = [
            Factors(product(x, self.first.weight), product(x, self.second.weight))
            for x in map(self.unit, domains)
        ]
        mean, variance = self._statistics(raw)
        scale = self.norm.weight * torch.rsqrt(variance + self.norm.eps)
        shift = self.norm.bias - mean * scale
        if not torch.is_grad_enabled():
            return [Factors(a.mul_(scale).add_(shift), b.mul_(scale)) for a, b in raw]
        return [Factors(torch.addcmul(shift, a, scale), b * scale) for a, b in raw]

    def logits(self, a: Tensor, b: Tensor) -> Tensor:
        """Map factors a [M, H] and b [N, H] to logits [M, N], whose sigmoid is the similarity."""
        return pair_logits(a, b, self.out.weight[0]).add_(self.out.bias)

    def forward(self, features: Tensor) -> Tensor:
        """Map features [M, D] to the logits [M, M] of all their pairs."""
        return self.logits(*self.factors(features)[0])

    def _statistics(self, domains: list[Factors]) -> tuple[Tensor, Tensor]:
        """Return BatchNorm's mean and variance [H], and in training update the running ones."""
        running_mean, running_var, seen = self.norm.buffers()
        if not self.training:
            return running_mean, running_var
        pairs = sum(len(a) * len(b) for a, b in domains)
        groups = []
        for a, b in domains:
            (mean_a, var_a), (mean_b, var_b) = _Moments.apply(a), _Moments.apply(b)
            groups.append((len(a) * len(b) / pairs, mean_a + mean_b, var_a + var_b))
        mean = torch.stack([share * m for share, m, _ in groups]).sum(0)
        # The variance of a mixture is that within its groups plus that between their means.
        variance = torch.stack([share * (v + (m - mean) ** 2) for share, m, v in groups]).sum(0)
        with torch.no_grad():
            # Average the first batches evenly, or a short run would keep the arbitrary start.
            momentum = (1 / seen.add_(1).to(mean.dtype)).clamp_min(0.1)
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(variance * pairs / max(1, pairs - 1), momentum)
        return mean, variance

    @classmethod
    def restore(cls, state: dict[str, Tensor]) -> "SimNetHead":
        """Rebuild a head, in evaluation mode, from its state dict alone."""
        head = cls(state["unit.centre"], len(state["first.weight"]))
        head.load_state_dict(state)
        return head.eval()


class _Moments(torch.autograd.Function):
    """Each column's mean and biased variance, with no [M, H] temporary.

    torch.var_mean over the first dimension is not vectorised on CPUs, and is far slower.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(values, None, None, 0.0)
        ctx.save_for_backward(values, mean)
        return mean, variance

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_mean: Tensor, of_variance: Tensor) -> Tensor:
        values, mean = ctx.saved_tensors
        slope = 2 * of_variance / len(values)
        return torch.addcmul(of_mean / len(values) - slope * mean, values, slope)


class Discriminator(nn.Module):
    """Says whether a relation feature comes from base classes (Appendix Eq. 2)."""

    in_bfloat16 = False

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(hidden, hidden)
        self.norm = nn.LayerNorm(hidden)
        self.out = nn.Linear(hidden, 1)

    def forward(self, relations: Tensor) -> Tensor:
        """Map the relation features [P, H] of P pairs to logits [P]."""
        hidden = linear(relations, self.hidden.weight, in_bfloat16=self.in_bfloat16)
        return self.out(self.norm(hidden + self.hidden.bias).relu())[:, 0]
