"""Learning from a reviewer's answers which other labels are wrong.

The run's logit is corrected by a Gaussian process with a logistic likelihood. Its kernel is a sum
of linear parts: some are shared by all classes, so that what is unwanted in one carries to the
others, and some belong to one class. Features count from their class's centre, or a shared
direction would raise or lower whole classes that nobody has looked at.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from weakshot.core.rng import generator
from weakshot.core.scoring.review.likeness import products, units

# The prior variances of the parts, in squared logits.
SHIFT = 0.5
"""A shift of all logits, for a user who is stricter or laxer than the run."""
SLOPE = 0.1
"""A factor on them, for a run that is too sure or too unsure."""
CLASS_SHIFT = 0.3
SHARED_DIRECTION, CLASS_DIRECTION = 4.0, 3.0
"""Directions among the features. One answer then moves its look-alikes by about a logit."""
MAX_LOGIT, MAX_SLOPED_LOGIT = 10, 5
"""Scores of 0 and 1 need a finite logit, and must not have more say in the slope than any other."""
MAX_ANSWERS = 1500
"""The fit is cubic in the answers, and takes about half a second for so many."""
MAX_FLAGGED_SCORE = 2 / 3
"""As in `auto`: an image that is twice as likely right as wrong is never flagged."""
QUESTIONS = 5
"""Asked between two fits. More would repeat each other, and fewer would keep the user waiting."""
_CANDIDATES, _NEWTON_STEPS, _CENTRE_ROWS = 50, 20, 128


class Answers(NamedTuple):
    """Some images' rows [n], and whether each one's label is right."""

    rows: np.ndarray
    is_right: np.ndarray


def rescore(
    features: np.ndarray, labels: np.ndarray, scores: np.ndarray, answers: Answers
) -> np.ndarray:
    """Return the probability [N] that each label is right, given the answers.

    Args:
        features: int8 [N, D].
        labels: The classes [N], in long runs of one class.
        scores: The probabilities [N] before any answer, for the answered images too.
        answers: At least one.
    """
    with np.errstate(divide="ignore"):
        logits = (np.log(scores) - np.log1p(-scores)).clip(-MAX_LOGIT, MAX_LOGIT)
    slopes = logits.clip(-MAX_SLOPED_LOGIT, MAX_SLOPED_LOGIT)
    (rows, is_right), counts = _sampled(answers, scores)
    starts = np.append(0, np.flatnonzero(np.diff(labels)) + 1)
    runs = [slice(*ends) for ends in pairwise([*starts, len(labels)])]
    centres = np.stack([_centre(features[run], scores[run]) for run in runs])
    x = units(features[rows]) - centres[starts.searchsorted(rows, "right") - 1]
    gram, classes = x @ x.T, labels[rows]
    kernel = SHIFT + SLOPE * np.outer(slopes[rows], slopes[rows]) + SHARED_DIRECTION * gram
    kernel += (classes[:, None] == classes) * (CLASS_SHIFT + CLASS_DIRECTION * gram)
    alpha = _posterior_mode(kernel, logits[rows], is_right, counts)

    # Every part is linear, so each class has one direction, and all images take one pass.
    logits += float(SHIFT * alpha.sum()) + float(SLOPE * alpha @ slopes[rows]) * slopes
    shared = SHARED_DIRECTION * alpha @ x
    for run, centre in zip(runs, centres, strict=True):
        own = classes == labels[run.start]
        direction = shared + CLASS_DIRECTION * alpha[own] @ x[own]
        shift = float(CLASS_SHIFT * alpha[own].sum() - centre @ direction)
        logits[run] += products(features[run], direction) + shift
    return _sigmoid(logits)


def flagged(scores: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Mask the scores [N] below the threshold that has the best expected F1 among the `counted`."""
    wrong = 1 - np.sort(scores[counted]).astype(np.float64)
    f1 = 2 * wrong.cumsum() / (np.arange(1, len(wrong) + 1) + wrong.sum())
    return scores < min(MAX_FLAGGED_SCORE, 1 - f1.max(initial=0) / 2)


def questions(features: np.ndarray, scores: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Choose up to QUESTIONS rows of the mask `allowed`: doubtful ones that do not look alike."""
    rows = np.flatnonzero(allowed)
    doubt = scores[rows] * (1 - scores[rows])
    if len(rows) > _CANDIDATES:
        rows = rows[np.argpartition(-doubt, _CANDIDATES)[:_CANDIDATES]]
    x, worth, chosen = units(features[rows]), scores[rows] * (1 - scores[rows]) + 1e-9, []
    for _ in range(min(QUESTIONS, len(rows))):
        chosen.append(best := int(worth.argmax()))
        worth *= 1 - (x @ x[best]).clip(0, 0.99) ** 2  # The share that this answer leaves open.
        worth[best] = -1
    return rows[np.array(chosen, int)]


def _centre(features: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The mean [D] of some of a class's images, each weighted by its score."""
    some = slice(None, None, -(-len(scores) // _CENTRE_ROWS))
    weights = scores[some].astype(np.float64) + 1e-6
    return weights @ units(features[some]) / weights.sum()


def _sampled(answers: Answers, scores: np.ndarray) -> tuple[Answers, np.ndarray]:
    """Return about MAX_ANSWERS answers at most, and how many each stands for.

    Verdicts on whole groups mostly confirm the scores, so surprising answers are the likelier to
    stay. The counts undo that bias.
    """
    if len(answers.rows) <= MAX_ANSWERS:
        return answers, np.ones(len(answers.rows))
    surprise = np.abs(answers.is_right - scores[answers.rows]) + 0.02
    chance = np.minimum(1, MAX_ANSWERS * surprise / surprise.sum())
    # An image keeps its draw as others are answered, so the scores do not jump about.
    kept = generator(0, "answers").random(len(scores))[answers.rows] < chance
    return Answers(answers.rows[kept], answers.is_right[kept]), 1 / chance[kept]


def _posterior_mode(
    kernel: np.ndarray, offsets: np.ndarray, targets: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Return the α [n] for which `kernel @ α` is the likeliest correction, by Newton's method."""

    def loss(alpha: np.ndarray) -> float:
        shift = kernel @ alpha
        return alpha @ shift / 2 + counts @ np.logaddexp(0, (1 - 2 * targets) * (offsets + shift))

    alpha = np.zeros(len(targets))
    for _ in range(_NEWTON_STEPS):
        p, before = _sigmoid(offsets + kernel @ alpha), loss(alpha)
        curvature = np.eye(len(p)) + (counts * p * (1 - p))[:, None] * kernel
        step = np.linalg.solve(curvature, counts * (targets - p) - alpha)
        while loss(alpha + step) > before:
            step /= 2
        alpha += step
        if before - loss(alpha) < 1e-3 * before:
            break
    return alpha


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logits / 2)) / 2
