"""Wrong images that no other class claims, such as ginger biscuits in a search for ginger.

Their labels are no surprise, so the noise model passes them. They only fit their own class badly.
Each *view* measures that fit in its own way: by the class's name, by its usual look, and so on. The
views are weighed by how well they agree on this data, and a mixture on their sum gives a gate.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from scipy.optimize import nnls
from torch import Tensor

from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.evidence.base import Evidence, Round, rows_of
from weakshot.core.scoring.auto.evidence.gates import TINY, ramp
from weakshot.core.scoring.auto.evidence.mixture import fit_mixture
from weakshot.core.scoring.auto.noise import Posterior

NAME = "name"
"""The view of the class names. It alone does not learn a class's look from the class's images."""


@dataclass(frozen=True)
class Membership(Evidence):
    """Evidence that a row which fits its class badly in several views is an outlier."""

    views: Mapping[str, Tensor]
    """Each is [N]: 0 for an unrelated image, higher for a better fit, and NaN if it cannot tell.
    The model's own cosine is always a further view, called `classes`."""
    shares: dict[str, float] = field(default_factory=dict)
    """Receives each view's share of the weight, for the user to see."""

    def take(self, rows: Tensor) -> Evidence:
        return Membership({name: rows_of(view, rows) for name, view in self.views.items()})

    def findings(self) -> dict[str, float]:
        return self.shares

    def revise(self, posterior: Posterior, state: Round) -> Posterior:
        """Move the rows that fit their class badly to the background."""
        data, right = state.data, posterior.meant[:, 0]
        pool = (data.noisy & ~data.is_other).float()
        if pool.sum() < CONSTANTS.min_membership_rows:
            return posterior
        views = {"classes": state.candidates.cosines[:, 0], **self.views}
        scaled, shares = _weigh(torch.stack([*views.values()], 1), right, pool)
        if NAME in views:
            # The other views are learnt from the same labels, so they agree more than they know.
            is_name = torch.tensor([float(view == NAME) for view in views])
            shares = shares.lerp(is_name, CONSTANTS.name_share)
        self.shares.update(zip(views, shares.tolist(), strict=True))
        fit, weights = _combine(scaled, shares), right * pool
        unrelated = fit_mixture(fit, weights, data, related=False)

        # A second peak may also be a second look of the class, such as a folded wing. Such images
        # occur under one label only, so they count just where the name rejects them too.
        strange = state.surprising.float() / (1 - 1 / data.classes)
        separation = torch.tensor(unrelated.separation)
        if data.classes <= CONSTANTS.max_few_classes:
            strange = strange.lerp(torch.ones(()), ramp(separation, *CONSTANTS.sure_separation))
        if NAME in views:
            strange = strange.masked_fill(scaled[:, [*views].index(NAME)] < CONSTANTS.unnamed, 1)
        plain = float(weights @ (strange * (-unrelated.log_odds).sigmoid()) / pool.sum())
        mixture, allowed = unrelated, plain
        if NAME in views:
            # Related images cannot be told from a clean class's long tail by their fits. So they
            # may only be a multiple of the outliers that are beyond doubt.
            mixture = fit_mixture(fit, weights, data, related=True)
            certain = plain + float(pool @ state.background / pool.sum())
            allowed += CONSTANTS.related * max(0, certain - CONSTANTS.clean_outliers)
        is_clear = ramp(separation, *CONSTANTS.separation)
        if NAME in views:
            # Among mostly wrong images the right ones' peak is hard to place, and seems wide.
            logits = (views[NAME] / scaled[:, [*views].index(NAME)]).nanmedian()
            is_known = ramp(logits, *CONSTANTS.known_names)
            is_clear = ramp(separation, *CONSTANTS.named_separation).maximum(is_known)
        allowed *= float(is_clear)
        kept = _capped(mixture.log_odds, weights / pool.sum(), allowed + TINY)
        meant = posterior.meant.clone()
        meant[:, 0] *= torch.where(data.is_other, 1, kept)
        return posterior._replace(meant=meant)


def _weigh(views: Tensor, right: Tensor, pool: Tensor) -> tuple[Tensor, Tensor]:
    """Scale the views [N, V] so that right rows average 1, and choose their shares [V].

    The shares are those of linear discriminant analysis, kept positive, between the rows that the
    views together find right and all the others. So a view that disagrees with the rest, or only
    repeats them, gets little. `right` [N] is the probability of being right before this evidence,
    and `pool` [N] is 1 for the rows to learn from.
    """
    present, values = views.isfinite().float(), views.nan_to_num()

    def mean(of: Tensor, weights: Tensor) -> Tensor:
        return (weights @ (of * present)) / (weights @ present).clamp_min(TINY)

    def moments(gaps: Tensor, weights: Tensor) -> Tensor:
        return ((gaps * present).T * weights) @ (gaps * present)

    gaps = values - mean(values, right * pool)
    standard = gaps * present / mean(gaps.square(), right * pool).sqrt().clamp_min(TINY)
    fits = (2 * standard.sum(1) / present.sum(1)).sigmoid()
    for _ in range(CONSTANTS.weighing_steps):
        good, bad = pool * right * fits, pool * (1 - right * fits)
        scaled = values / mean(values, good).clamp_min(TINY)
        low = mean(scaled, bad)
        within = moments(scaled - 1, good) + moments(scaled - low, bad)
        within = within / ((present.T * pool) @ present).clamp_min(1)
        # Views with different missing rows need not give a valid covariance, hence the clamp.
        within = within.lerp(within.diag().diag(), CONSTANTS.view_shrinkage).double()
        variances, axes = torch.linalg.eigh(within)
        roots = variances.clamp_min(TINY**2).sqrt()
        system = (axes * roots).T, (1 - low).double() @ axes / roots
        shares = nnls(*(side.cpu().numpy() for side in system))[0]
        shares = torch.from_numpy(shares / (shares.sum() + TINY)).to(views) + TINY
        scaled = torch.where(views.isfinite(), scaled, torch.nan)
        fit = _combine(scaled, shares)
        fits = (CONSTANTS.core_slope * (fit - CONSTANTS.core_fit)).sigmoid()
    return scaled, shares / shares.sum()


def _combine(scaled: Tensor, shares: Tensor) -> Tensor:
    """Return the weighted mean [N] of the views that each row has."""
    return scaled.nan_to_num() @ shares / (scaled.isfinite().float() @ shares)


def _capped(log_odds: Tensor, weights: Tensor, allowed: float) -> Tensor:
    """Return the gate [N], with all its odds raised until it hides at most `allowed`."""
    low, high = 0.0, 30.0
    for _ in range(16):
        middle = (low + high) / 2
        is_enough = weights @ (-log_odds - middle).sigmoid() <= allowed
        low, high = (low, middle) if is_enough else (middle, high)
    return (log_odds + high).sigmoid()
