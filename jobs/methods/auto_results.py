"""What `auto` hands back: its columns, its figures by class, and its warnings."""

from collections import Counter
from typing import Any

import pyarrow as pa
from torch import Tensor

from weakshot.core.errors import some
from weakshot.core.scoring.auto.components import Candidates
from weakshot.core.scoring.auto.decisions import ISSUES, MISLABELED, Beliefs, Decisions
from weakshot.core.scoring.auto.rows import Labelling
from weakshot.data_pipes.loader.features import FeatureStore
from weakshot.data_pipes.samples import IDENTITY
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.stages.scores import Scored, Scores

MAX_CONFUSIONS = 3
"""How many classes a class's `confused_with` lists in metrics.json."""


def scored(decisions: Decisions, beliefs: Beliefs, data: Labelling, classes: list[str]) -> Scored:
    """Turn the decisions into the columns of scores.parquet, and the figures by class."""
    suggested = pa.array(decisions.suggested.numpy(), mask=(decisions.suggested < 0).numpy())
    columns = {
        "issue": pa.array(ISSUES, pa.large_string()).take(decisions.issue.numpy()),
        "suggested_label": pa.array(classes, pa.large_string()).take(suggested),
    }
    per_class = _per_class(decisions, beliefs.unmeant[: data.web], data, classes)
    return Scored(decisions.score.numpy(), decisions.weight.numpy(), columns, per_class)


def _per_class(
    decisions: Decisions, unmeant: Tensor, data: Labelling, classes: list[str]
) -> dict[str, dict[str, Any]]:
    labels, flipped = data.labels[: data.web], decisions.issue == MISLABELED
    confusions: list[Counter[str]] = [Counter() for _ in classes]
    pairs = labels[flipped] * len(classes) + decisions.suggested[flipped]
    for pair, count in zip(*(t.tolist() for t in pairs.unique(return_counts=True)), strict=True):
        confusions[pair // len(classes)][classes[pair % len(classes)]] = count
    right, other = (
        labels.bincount(values, len(classes)).tolist() for values in (decisions.score, unmeant)
    )
    return {
        classes[at]: {
            "confused_with": dict(confusions[at].most_common(MAX_CONFUSIONS)),
            "other_meaning": at != data.other
            and max(other[at], *confusions[at].values(), 0) > max(1, right[at]),
        }
        for at in labels.unique().tolist()
    }


def doubts(
    clean: FeatureStore | None, candidates: Candidates, doubtful: Tensor, classes: list[str]
) -> list[dict[str, Any]]:
    """Each doubtful shot's id, source and label, and the class that it looks like."""
    if clean is None:
        return []
    shots = candidates.rows(doubtful)
    nearest = shots.classes.gather(1, shots.cosines.argmax(1, keepdim=True))[:, 0]
    rows = clean.table.select(IDENTITY).filter(doubtful[-len(clean) :].numpy()).to_pylist()
    return [row | {"suggested_label": classes[k]} for row, k in zip(rows, nearest, strict=True)]


def report(context: RunContext, splits: Splits, scores: Scores) -> dict[str, Any]:
    """Say what was found about whole classes and shots, and return it for metrics.json."""
    found = scores.findings
    if names := [name for name, figures in scores.per_class.items() if figures["other_meaning"]]:
        context.note(
            f"Another meaning of the name seems to dominate the web images of {some(names)}. "
            "Look at them in the report; a more specific search may help."
        )
    if found["junk"]:
        context.note(
            f"The web images of {some(found['junk'])} have almost nothing in common, so none is "
            "called ok. Search for them again or, for a catch-all, give it as --other."
        )
    if found["twins"]:
        context.note(
            f"The classes {some([*map(' / '.join, found['twins'])])} cannot be told apart. "
            "If they are one class, give them one name."
        )
    shots = [{key: shot[key] for key in shot if key != "id"} for shot in found["shots"]]
    if shots:
        context.note(
            f"{len(shots):,} --clean images look like another class, and were not used: "
            f"{some([shot['source'] for shot in shots])}. metrics.json lists them all."
        )
    metrics = {
        "junk_classes": found["junk"],
        "twin_classes": found["twins"],
        "doubtful_shots": shots,
    }
    names_used = {**splits.views.about, "shares": found["shares"]} if splits.views else {"used": 0}
    return metrics | {"names": names_used}
