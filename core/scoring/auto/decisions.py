"""From probabilities to decisions: each web image's issue, and how it is trained on."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.noise import Posterior
from weakshot.core.scoring.auto.rows import NO_CLASS, UNKNOWN, Labelling

ISSUES = ("ok", "mislabeled", "outlier", "ambiguous")
OK, MISLABELED, OUTLIER, AMBIGUOUS = range(len(ISSUES))


class Beliefs(NamedTuple):
    """What the decisions need of a posterior. Every tensor is [N]."""

    right: Tensor
    """The probability of the labelled class, in its intended meaning."""
    unmeant: Tensor
    """That of another meaning of its name."""
    flips: Tensor
    """That of any other class."""
    rival: Tensor
    """The likeliest other class."""
    chance: Tensor
    """That class's probability."""

    @classmethod
    def of(cls, candidates: Tensor, posterior: Posterior) -> "Beliefs":
        """`candidates` [N, T] are the classes that the columns of `posterior` stand for."""
        others = posterior.meant[:, 1:]
        chance, best = others.max(1)
        rival = candidates.gather(1, best[:, None] + 1)[:, 0]
        flips = others.sum(1) + posterior.stray
        return cls(posterior.meant[:, 0], posterior.unmeant[:, 0], flips, rival, chance)


class Decisions(NamedTuple):
    """The verdict on each web image. Every tensor is [web rows]."""

    score: Tensor
    """The probability that the given label is right."""
    issue: Tensor
    """An index into ISSUES."""
    suggested: Tensor
    """A class, or NO_CLASS."""
    weight: Tensor
    """For training as the suggested class or, without one, as labelled."""


def decide(
    beliefs: Beliefs,
    data: Labelling,
    junk: Tensor | None = None,
    leaders: Tensor | None = None,
) -> Decisions:
    """Turn the model's beliefs into a verdict on each web image.

    What `data` knows for certain overrules the model. No image of the classes of the mask `junk`
    [C] is `ok`. Rows with equal `leaders` [web] are a burst, and share the weight of one image.
    """
    right, _, flips, rival, chance = beliefs
    # `nothing` is the probability of no class at all, which is right for a row of the catch-all.
    nothing = (1 - right - flips).clamp(0, 1)
    score, unsure = _share_among_copies(torch.where(data.is_other, nothing, right), data)
    wrong, flipped = score < _threshold(score[data.noisy]), (flips > nothing) | data.is_other
    issue = torch.where(wrong, torch.where(flipped, MISLABELED, OUTLIER), OK)
    suggested = torch.where(issue == MISLABELED, rival, data.labels)
    weight = torch.where(issue == MISLABELED, chance, score)
    suggested[issue == OUTLIER] = NO_CLASS if data.other is None else data.other
    if data.other is not None:
        weight = torch.where(issue == OUTLIER, nothing, weight)
    weight = weight.masked_fill(wrong & (score >= 0.5), 0)  # Too close to call either way.
    decisions = Decisions(score, issue, suggested, weight)
    _hold(decisions, data, unsure, score)
    if junk is not None:
        _hold(decisions, data, junk[data.labels] & (issue == OK), score)
    if leaders is not None:
        weight[: data.web] /= leaders.bincount()[leaders]
    _take_known(decisions, data)
    _hold(decisions, data, _last_of_their_class(decisions, data), torch.full_like(score, 0.5))
    return Decisions(*(part[: data.web] for part in decisions))


def _threshold(scores: Tensor) -> float:
    """The score below which flags have the best expected F1, were the scores calibrated."""
    wrong = (1 - scores.double()).sort(descending=True).values
    f1 = 2 * wrong.cumsum(0) / (torch.arange(1, len(wrong) + 1) + wrong.sum())
    return min(CONSTANTS.max_flagged_score, 1 - float(f1.max()) / 2) if len(wrong) else 0.5


def _share_among_copies(score: Tensor, data: Labelling) -> tuple[Tensor, Tensor]:
    """Make the labels of one picture compete, since it has one class however it is filed.

    Returns the new scores [N], and a mask of the rows whose picture has no clear winner.
    """
    groups = data.groups.unique(return_inverse=True)[1]
    _, filings, copies = (groups * data.classes + data.labels).unique(True, True, True)

    # Each distinct label of a picture counts once, however many copies carry it.
    def over_group(values: Tensor) -> Tensor:
        return torch.bincount(groups, values / copies[filings])[groups]

    odds = score.double().logit(1e-6).exp()
    several, total = over_group(torch.ones_like(odds)) > 1.5, over_group(odds)
    shared = (odds / (1 + total)).float()
    best = torch.zeros_like(shared).scatter_reduce_(0, groups, shared, "amax")[groups]
    return torch.where(several, shared, score), several & (best < CONSTANTS.decisive_score) & (
        total > 1
    )


def _hold(decisions: Decisions, data: Labelling, rows: Tensor, weights: Tensor) -> None:
    """Call these rows ambiguous, and train on them as labelled."""
    decisions.issue[rows], decisions.suggested[rows] = AMBIGUOUS, data.labels[rows]
    decisions.weight[rows] = weights[rows]


def _take_known(decisions: Decisions, data: Labelling) -> None:
    """Overwrite the decisions for the rows whose true class is known."""
    rows = data.known != UNKNOWN
    known, right = data.known[rows], (data.known == data.labels)[rows]
    decisions.score[rows], decisions.weight[rows] = right.float(), (known != NO_CLASS).float()
    decisions.issue[rows] = torch.where(
        right, OK, torch.where(known == NO_CLASS, OUTLIER, MISLABELED)
    )
    decisions.suggested[rows] = known


def _last_of_their_class(decisions: Decisions, data: Labelling) -> Tensor:
    """Mask the best rejected rows of each class that would fall below `min_class_size`."""
    kept = (decisions.suggested == data.labels) & ~data.silent
    lacking = CONSTANTS.min_class_size - data.by_class(kept.long())
    rejected = ~kept & data.noisy & (data.known == UNKNOWN)
    rows = (rejected & (lacking[data.labels] > 0)).nonzero()[:, 0]
    rows = rows[np.lexsort((-decisions.score[rows], data.labels[rows]))]
    labels = data.labels[rows]
    ranks = torch.arange(len(rows)) - torch.searchsorted(labels, labels)
    return torch.zeros_like(kept).index_fill_(0, rows[ranks < lacking[labels]], True)
