"""Outliers that resemble their class, so that their labels are no surprise.

The least typical rows of each class pass through a gate, whose position is averaged over a prior
and any verified rows. What the gate takes from a row goes to the background.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.evidence.base import Evidence, Round
from weakshot.core.scoring.auto.evidence.gates import TINY, expected_share, log_likelihood
from weakshot.core.scoring.auto.noise import Posterior


@dataclass(frozen=True)
class LookAlikes(Evidence):
    """Evidence that a row which is untypical of its class is an outlier."""

    by_verified: bool = True
    """Whether verified rows help to place the gate. Not if `Membership` goes by them too."""

    def revise(self, posterior: Posterior, state: Round) -> Posterior:
        """Move the least typical members of each class to the background."""
        data, candidates, priors, sharpness = (
            state.data,
            state.candidates,
            state.priors,
            state.sharpness,
        )
        right = posterior.meant[:, 0]
        weights = right * data.noisy + 1e-9
        clusters = sharpness * candidates.cluster_cosines + priors.clusters[candidates.clusters]
        margins = candidates.cosines - clusters.logsumexp(1, keepdim=True) / sharpness

        def standard(values: Tensor) -> Tensor:
            """[N, T or 1], by the mean of each candidate's right rows and the spread of all."""
            means = data.by_class(weights * values[:, 0]) / data.by_class(weights).clamp_min(1e-9)
            values = values - means[candidates.classes[:, : values.shape[1]]]
            return values / _mean(values[:, 0].square(), weights).sqrt().clamp_min(TINY)

        # A typical row is near its class, and nearer to it than to the background.
        typical = standard(standard(candidates.cosines) + standard(margins))
        gates = (
            CONSTANTS.min_kept
            + (1 - CONSTANTS.min_kept)
            * (
                CONSTANTS.gate_slope * (typical[:, :1] + torch.tensor(CONSTANTS.gate_shifts))
            ).sigmoid()
        )
        # The prior is exponential in the share that a gate hides. The gates are unevenly spaced in
        # that share, so each is weighted by the interval that it stands for.
        hidden = 1 - _mean(gates, weights)
        prior = (torch.gradient(hidden)[0] + 1e-9).log() - hidden / expected_share(
            CONSTANTS.look_alikes, right, data
        )
        kept = gates @ (
            prior + log_likelihood(gates, right, data, self.by_verified).sum(0)
        ).softmax(0)
        moved = _flips_kept(typical, posterior.meant * data.noisy[:, None])
        return posterior._replace(meant=posterior.meant * torch.cat([kept[:, None], moved], 1))


def _flips_kept(typical: Tensor, weights: Tensor) -> Tensor:
    """Return the share [N, T - 1] to keep of each row's probability of being a flip.

    Truly flipped images are about as typical of their class as right ones are, so a surplus of
    untypical ones must be outliers.
    """
    labelled, others = typical[:, 0], typical[:, 1:]
    right, flipped = weights[:, 0] + 1e-9, weights[:, 1:].flatten() + 1e-9
    usual = _mean((labelled > 0).float(), right).clamp_min(TINY)
    ratio = _mean((others > 0).flatten().float(), flipped) / usual
    wanted = ratio.sqrt()  # Halfway, since it is the untypical images that people confuse.
    gates = (
        (CONSTANTS.gate_slope * (others + shift)).sigmoid()
        for shift in torch.tensor(CONSTANTS.gate_shifts) - 1
    )
    return min(gates, key=lambda gate: abs(float(_mean(gate.flatten(), flipped) - wanted)))


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return weights @ values / weights.sum()
