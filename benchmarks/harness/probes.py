"""What a user gets without weakshot: a tuned logistic probe, alone or with cleanlab."""

import contextlib
import io
import warnings
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import normalize

from weakshot.benchmarks.harness.detection import of_flags

PENALTIES = (0.3, 1, 3, 10, 30)
"""The values of scikit-learn's C, the inverse of the L2 penalty, that a probe chooses from."""


class Labelled(NamedTuple):
    """Features [N, D] and their class names [N]."""

    features: np.ndarray
    labels: np.ndarray

    def only(self, kept: np.ndarray) -> "Labelled":
        return Labelled(self.features[kept], self.labels[kept])


def run_peers(
    sets: dict[str, Labelled], wrong: np.ndarray, seed: int, name_logits: np.ndarray | None = None
) -> dict[str, dict[str, float]]:
    """Return the figures of cleanlab, a plain probe, and an oracle that drops the `wrong` rows.

    All work on centred unit features, and train on the clean images too. Given the logits [N, C] of
    the sorted classes' names, zero-shot filtering is a peer as well.
    """
    centre = sets["web"].features.mean(0)
    unit = {role: Labelled(normalize(x - centre), y) for role, (x, y) in sets.items()}
    web, shots = unit["web"], [unit["clean"]] if "clean" in unit else []

    def fitted(*parts: Labelled) -> LogisticRegressionCV:
        folds = StratifiedKFold(3, shuffle=True, random_state=seed)
        probe = LogisticRegressionCV(Cs=PENALTIES, cv=folds, scoring="accuracy", max_iter=300)
        return probe.fit(*map(np.concatenate, zip(*parts, strict=True)))

    def top1(probe: LogisticRegressionCV) -> dict[str, float]:
        return {"top1": 100 * probe.score(*unit["test"])}

    with warnings.catch_warnings(action="ignore"):
        plain = fitted(web, *shots)
        score, flagged = find_with_cleanlab(web, float(np.ravel(plain.C_)[0]), seed)
        kept = top1(fitted(web.only(~flagged), *shots))
        zero_shot = {}
        if name_logits is not None:
            # It drops the images that another class's name fits better, and ranks by its own.
            labels = np.unique(web.labels, return_inverse=True)[1]
            dropped, by_name = (
                name_logits.argmax(1) != labels,
                name_logits[range(len(wrong)), labels],
            )
            figures = top1(fitted(web.only(~dropped), *shots)) | of_flags(by_name, dropped, wrong)
            zero_shot = {"zero-shot": figures}
        return zero_shot | {
            "cleanlab": kept | of_flags(score, flagged, wrong),
            "plain probe": top1(plain),
            "oracle": top1(fitted(web.only(~wrong), *shots)),
        }


def find_with_cleanlab(web: Labelled, penalty: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Its label score, and its label issues and outliers, from out-of-fold probabilities."""
    from cleanlab import Datalab

    probe = LogisticRegression(C=penalty, max_iter=300)
    folds = StratifiedKFold(5, shuffle=True, random_state=seed)
    labels = np.unique(web.labels, return_inverse=True)[1]
    chances = cross_val_predict(probe, web.features, labels, cv=folds, method="predict_proba")
    with contextlib.redirect_stdout(io.StringIO()):
        datalab = Datalab({"label": labels}, label_name="label")
        kinds = {
            "label": {"clean_learning_kwargs": {"find_label_issues_kwargs": {"n_jobs": 1}}},
            "outlier": {},
        }
        datalab.find_issues(pred_probs=chances, features=web.features, issue_types=kinds)
    found = datalab.get_issues()
    flagged = found["is_label_issue"] | found["is_outlier_issue"]
    return found["label_score"].to_numpy(), flagged.to_numpy()
