"""What metrics.json and the report say of each class."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from weakshot.data_pipes.samples import Samples


def issue_counts(scores: Samples) -> dict[str, dict[str, int]]:
    """The entry `issues` of metrics.json, if the method names any."""
    if "issue" not in scores.table.column_names:
        return {}
    counted = scores.table["issue"].value_counts().to_pylist()
    return {"issues": dict(sorted((row["values"], row["counts"]) for row in counted))}


def class_figures(scores: Samples, *others: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """From the scores of all web images. Each of `others` adds figures, by class."""
    labels, count = scores.labels(scores.classes), len(scores.classes)
    images = np.bincount(labels)
    columns = {"images": images, "mean_score": np.bincount(labels, scores.column("score")) / images}
    if "issue" in scores.table.column_names:
        issues = scores.column("issue")
        for name, issue in (("mislabeled", "mislabeled"), ("outliers", "outlier")):
            columns[name] = np.bincount(labels[issues == issue], minlength=count)
        columns["noise"] = 100 * (1 - columns["mean_score"])
    figures = {
        name: {key: values[at].item() for key, values in columns.items()}
        for at, name in enumerate(scores.classes)
    }
    for more in others:
        for name, own in more.items():
            figures.setdefault(name, {"images": 0}).update(own)
    return dict(sorted(figures.items()))
