"""How well wrong labels are found. They are the positives, and all web images are pooled."""

import numpy as np
import pyarrow as pa
from sklearn.metrics import precision_recall_fscore_support, roc_auc_score

BINS = 15
FORMS = {"top1": "{:.1f}", "flagged": "{:.1%}", "noise": "{:.1%}", "agreement": "{:.1%}"}
TITLES = {"top1": "Top-1", "auroc": "AUROC", "f1": "F1", "ece": "ECE"}
ORDER = ("top1", "auroc", "f1", "precision", "recall", "ece", "flagged", "noise", "agreement")


def flags(scores: pa.Table) -> np.ndarray:
    """Return the mask [N] of the images that `auto` calls wrong."""
    return np.isin(scores["issue"].to_numpy(), ("mislabeled", "outlier"))


def agreements(by_seed: list[np.ndarray]) -> np.ndarray:
    """Return for each of S > 1 masks of `flags` the share of verdicts that another seed repeats."""
    masks = np.stack(by_seed)
    return ((masks[:, None] == masks).mean(2).sum(1) - 1) / (len(masks) - 1)


def of_scores(scores: pa.Table, wrong: np.ndarray) -> dict[str, float]:
    """Return `of_flags` for `auto`'s scores, the calibration error, and the noise they report."""
    score, flagged = scores["score"].to_numpy(), flags(scores)
    gaps = np.bincount(np.minimum(score * BINS, BINS - 1).astype(int), score - ~wrong)
    return of_flags(score, flagged, wrong) | {
        "ece": float(np.abs(gaps).sum() / len(score)),
        "noise": float(1 - score.mean()),
    }


def of_flags(score: np.ndarray, flagged: np.ndarray, wrong: np.ndarray) -> dict[str, float]:
    """Return the share flagged and, if any label is wrong, precision, recall, F1 and AUROC.

    All arguments are [N]. `score` is higher for a right label, and the other two are masks.
    """
    figures = {"flagged": float(flagged.mean())}
    if wrong.any():
        found = precision_recall_fscore_support(wrong, flagged, average="binary", zero_division=0)
        figures |= zip(("precision", "recall", "f1"), found, strict=False)
        figures["auroc"] = float(roc_auc_score(wrong, -score))
    return figures


def header() -> list[str]:
    """Return the titles of the figures' columns."""
    return [TITLES.get(key, key.capitalize()) for key in ORDER]


def cells(trials: list[dict[str, float]]) -> list[str]:
    """Format the mean of each figure over the trials, in the order of `header`."""
    means = {key: np.mean([trial[key] for trial in trials]) for key in trials[0]}
    return [FORMS.get(key, "{:.3f}").format(means[key]) if key in means else "" for key in ORDER]
