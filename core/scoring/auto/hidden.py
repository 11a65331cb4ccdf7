"""Wrong images that resemble the rest of their pool, so that their labels are no surprise.

Only verified images can show these. A gate keeps a share of each row's probability, and is likely
if it keeps more of the verified images than of the pool.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from weakshot.core.scoring.auto.components import Evidence, Priors
from weakshot.core.scoring.auto.noise import Posterior, minimise
from weakshot.core.scoring.auto.rows import Labelling

LOOK_ALIKES = 0.2
"""The hidden share that is expected beforehand, as a multiple of the noise that labels show."""
OTHER_MEANINGS = 0.5
"""Likewise for the share of classes whose name has another meaning."""
_SLOPE = 3.0
_SHIFTS = torch.tensor([9, 3, 2.5, 2, 1.6, 1.3, 1, 0.7, 0.4])
_OFFSETS = torch.tensor([-1.0, 0.0, 1.0])
_TRUST = 0.6  # Shots are compared with one another, so they are not independent witnesses.
_FROM_MEANS = 0.7
_DOUBT = 0.05  # A pool may be so misleading that its right rows seem the wrong ones.
_MIN_KEPT = 0.1
_TINY = 1e-3


def without_look_alikes(
    found: Posterior,
    data: Labelling,
    evidence: Evidence,
    priors: Priors,
    sharpness: float,
    closeness: Tensor,
) -> Posterior:
    """Move the least typical members of each class to the background."""
    right = found.meant[:, 0]
    weights = right * data.noisy + 1e-9
    clusters = sharpness * evidence.cluster_cosines + priors.clusters[evidence.clusters]
    margins = evidence.cosines - clusters.logsumexp(1, keepdim=True) / sharpness

    def standard(values: Tensor) -> Tensor:
        """[N, T or 1], by the mean of each candidate's right rows and the spread of all."""
        means = data.by_class(weights * values[:, 0]) / data.by_class(weights).clamp_min(1e-9)
        values = values - means[evidence.classes[:, : values.shape[1]]]
        return values / _mean(values[:, 0].square(), weights).sqrt().clamp_min(_TINY)

    typical = standard(standard(evidence.cosines) + standard(margins))
    own = standard(typical[:, :1] + standard(closeness.nan_to_num()[:, None]) / 2)
    gates = _MIN_KEPT + (1 - _MIN_KEPT) * (_SLOPE * (own + _SHIFTS)).sigmoid()
    hidden = 1 - _mean(gates, weights)
    prior = (torch.gradient(hidden)[0] + 1e-9).log() - hidden / _expected(LOOK_ALIKES, right, data)
    kept = gates @ (prior + _log_likelihood(gates, right, data).sum(0)).softmax(0)
    moved = _flips_kept(typical, found.meant * data.noisy[:, None])
    return found._replace(meant=found.meant * torch.cat([kept[:, None], moved], 1))


def _flips_kept(typical: Tensor, weights: Tensor) -> Tensor:
    """Flipped images are as typical as right ones, so a surplus of untypical ones is outliers."""
    own, others = typical[:, 0], typical[:, 1:]
    right, flipped = weights[:, 0] + 1e-9, weights[:, 1:].flatten() + 1e-9
    usual = _mean((own > 0).float(), right).clamp_min(_TINY)
    ratio = _mean((others > 0).flatten().float(), flipped) / usual
    wanted = ratio.sqrt()  # Halfway, since it is the untypical images that people confuse.
    gates = ((_SLOPE * (others + shift)).sigmoid() for shift in _SHIFTS - 1)
    return min(gates, key=lambda gate: abs(float(_mean(gate.flatten(), flipped) - wanted)))


def without_other_meanings(
    found: Posterior, data: Labelling, evidence: Evidence, closeness: Tensor, *, first: bool
) -> Posterior:
    """Split each class that has shots from what else its name means, if the shots call for it."""
    right, judged = found.meant[:, 0], closeness.isfinite()
    if not (judged & data.noisy).any():
        return found
    values = closeness.nan_to_num()
    values = values / values[judged & data.noisy].square().mean().sqrt().clamp_min(_TINY)
    centre = torch.tensor([0, 2, _expected(OTHER_MEANINGS, right, data).logit()])
    fitted = centre.clone().requires_grad_()

    def hypotheses() -> tuple[Tensor, Tensor]:
        """A gate for each offset [N, H], and each class's log-odds of those and of none."""
        level, slope, share = fitted
        gates = (level + _OFFSETS + slope * values[:, None]).sigmoid()
        odds = _log_likelihood(pad(gates, (0, 1), value=1), right, data, judged)
        each = logsigmoid(share) - torch.tensor(float(len(_OFFSETS))).log()
        return gates, _TRUST * odds + torch.stack([*[each] * len(_OFFSETS), logsigmoid(-share)])

    minimise(
        lambda: (fitted - centre).square().sum() / 2 - hypotheses()[1].logsumexp(1).sum(),
        [fitted],
        20,
    )
    with torch.no_grad():
        gates, odds = hypotheses()
    split = (1 - odds.softmax(1)[:, -1]) * (data.by_class(judged.float()) > 0)
    gate = (gates * odds[:, :-1].softmax(1)[data.labels]).sum(1)
    if first:  # The other meanings have no means yet.
        kept = 1 - split[evidence.classes] / 2
    else:
        kept = evidence.meant.sigmoid()
        from_means = _FROM_MEANS * evidence.meant[:, 0].clamp(-8, 8)
        gate = ((1 - _FROM_MEANS / 2) * gate.logit(0.02) + from_means).sigmoid()
    kept[:, 0] = 1 - split[data.labels] * (1 - gate)
    return found._replace(meant=found.meant * kept, unmeant=found.meant * (1 - kept))


def _log_likelihood(
    gates: Tensor, right: Tensor, data: Labelling, among: Tensor | bool = True
) -> Tensor:
    """Of the verified rows under each of the gates [N, H], by class: [C, H].

    A shot is a draw from the right rows. A reviewer's verdict is an outcome for a given row.
    """
    gates, right = 0.02 + 0.96 * gates, right[:, None]
    weights = (right + _DOUBT) * data.noisy[:, None]
    kept = (data.by_class(weights * gates) + _TINY) / (data.by_class(weights) + _TINY)
    rows = ((data.shots | data.reviewed) & among).nonzero()[:, 0]
    gates, right, labels = gates[rows], right[rows], data.labels[rows]
    confirmed = (data.known[rows] == labels)[:, None]
    verdicts = torch.where(confirmed, right * gates.log(), (1 - right * gates).log())
    terms = torch.where(data.is_web[rows, None], verdicts, (gates / kept[labels]).log())
    return torch.zeros_like(kept).index_add(0, labels, terms)


def _expected(multiple: float, right: Tensor, data: Labelling) -> Tensor:
    """Where labels show no noise, little is hidden either."""
    return multiple * (1 - right[data.noisy & ~data.is_other].mean()).nan_to_num() + 0.002


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return weights @ values / weights.sum()
