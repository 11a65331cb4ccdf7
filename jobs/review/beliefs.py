"""What the run's scores and the user's verdicts together say about each picture."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from weakshot.core.scoring.review import learner
from weakshot.jobs.review.gallery import DUPLICATE, MISLABELED, NO_CLASS, OK, OUTLIER
from weakshot.jobs.review.verdicts import UNSEEN, Review

UNCALIBRATED_TRUST = 0.8
"""Scores that only rank are drawn towards 0.5 by this factor, so that answers can overrule them."""


@dataclass(frozen=True, eq=False)
class Beliefs:
    """Every array is [P]. Classes are those that remain after merging and dropping."""

    review: Review
    score: np.ndarray
    """The probability that the label is right: 0 or 1 where there is a verdict."""
    issue: np.ndarray
    suggested: np.ndarray
    """The class that a mislabeled picture shows, and otherwise NO_CLASS."""

    @cached_property
    def flagged(self) -> np.ndarray:
        return (self.issue == MISLABELED) | (self.issue == OUTLIER)

    @cached_property
    def open(self) -> np.ndarray:
        """The mask of the pictures that no verdict covers."""
        return (self.review.truth == UNSEEN) & (self.review.labels != NO_CLASS)


def believe(review: Review) -> Beliefs:
    """Score all pictures again from the verdicts. Without any, the run's own results stand."""
    gallery, labels, truth = review.gallery, review.labels, review.truth
    score, issue = gallery.score.copy(), gallery.issue.copy()
    if first := review.first_scores:  # A run has made the scores of those that it was given 0 or 1.
        rows = np.flatnonzero((score == 0) | (score == 1))
        rows = rows[np.isin(gallery.ids[rows], [*first])]
        score[rows] = [first[key] for key in gallery.ids[rows].tolist()]
        issue[rows] = np.where(score[rows] < 0.5, OUTLIER, OK)
    rival = np.where(issue == MISLABELED, review.fates[gallery.suggested], NO_CLASS)
    # What the run took for a flip is no fault once the two classes are one.
    joined = (rival == labels) & (labels != NO_CLASS)
    score[joined], issue[joined] = np.maximum(score, gallery.weight)[joined], OK
    rival[joined] = NO_CLASS
    seen, dropped = truth != UNSEEN, labels == NO_CLASS
    wrong = (issue == MISLABELED) | (issue == OUTLIER)
    if len(rows := np.flatnonzero(seen & ~dropped)):
        if not gallery.is_calibrated:
            score = 0.5 + UNCALIBRATED_TRUST * (score - 0.5)
        answers = learner.Answers(rows, truth[rows] == labels[rows])
        score = learner.rescore(gallery.features, labels, score, answers)
        score[rows], score[dropped] = answers.is_right, 0
        wrong = learner.flagged(score, ~dropped)
    score[dropped] = 0
    wrong = np.where(seen, truth != labels, wrong) | dropped
    suggested = np.where(wrong, np.where(seen, truth, np.where(dropped, NO_CLASS, rival)), NO_CLASS)
    issue[seen | (issue == MISLABELED) | (issue == OUTLIER)] = OK
    issue[gallery.withheld] = DUPLICATE
    issue[wrong] = np.where(suggested[wrong] == NO_CLASS, OUTLIER, MISLABELED)
    return Beliefs(review, score, issue, suggested)


def as_scores(beliefs: Beliefs) -> pa.Table:
    """Return the columns of scores.parquet that an export reads, as the app has them now."""
    gallery, moved = beliefs.review.gallery, beliefs.issue == MISLABELED
    weight = np.where(moved, np.where(beliefs.open, gallery.weight, 1), beliefs.score)
    weight[(beliefs.issue == OUTLIER) | gallery.withheld] = 0
    labels = np.where(moved, beliefs.suggested, beliefs.review.labels)
    files = gallery.web.table.select(["id", "input", "source", "label"])
    others = (0, len(files) - len(gallery))  # Further copies have no weight.
    names = pa.array(gallery.classes, pa.large_string()).take(np.pad(labels.clip(0), others))
    columns = {"score": beliefs.score, "weight": weight}
    for name, values in columns.items():
        files = files.append_column(name, pa.array(np.pad(values, others), pa.float32()))
    return files.append_column("suggested_label", names)
