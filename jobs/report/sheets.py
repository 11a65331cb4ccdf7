"""Choosing the report's pictures."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.samples import Samples
from weakshot.jobs.pipeline import Splits
from weakshot.jobs.report.charts import Histogram, histogram
from weakshot.jobs.stages.copies import Copies

MAX_PER_ROW = 16
MAX_PICTURES = 9000
MAX_GROUPS, MAX_MEMBERS = 50, 7
MAX_VERIFIED, MAX_ALL_VERIFIED = 3, 1000
"""The clean images that the large view shows of a class, and of all classes."""
ROWS = ("best", "doubtful", "worst")


@dataclass
class Picture:
    """An image on the page. `add_thumbnails` fills in its `uri`."""

    id: int
    source: str
    given: str
    """Its label before any merging, by which a verdict names it."""
    input: str = ""
    role: str = "web"
    score: float = 0
    issue: str | None = None
    suggested_label: str | None = None
    uri: str = ""


class Sheet(NamedTuple):
    """One class on the page: its scores, its pictures by ROWS and `reviewed`, and clean images."""

    number: int
    histogram: Histogram
    rows: dict[str, list[Picture]]
    verified: list[Picture]


class Group(NamedTuple):
    """A group of duplicates on the page: its size, and its first members."""

    size: int
    members: list[Picture]


def class_sheets(
    packed: Splits,
    scores: Samples,
    copies: Copies,
    reviewed: Collection[int],
    figures: Mapping[str, Any],
) -> tuple[dict[str, Sheet], int]:
    """Choose each class's best, doubtful and worst images, and count the flagged ones left out.

    What remains of MAX_PICTURES goes to further flagged images, and then to reviewed ones. If there
    are too many classes, those with the lowest `mean_score` in `figures` are shown.

    Args:
        packed: The sets as they were packed.
        scores: A row for each web image, in the order of `packed`.
        copies: Only one copy of a picture is shown in each class.
        reviewed: The ids of the images that have verdicts.
        figures: The entry `per_class` of metrics.json.
    """
    values, labels = scores.column("score"), scores.labels(scores.classes)
    judged, seen = copies.stand_ins == scores.column("id"), scores.among(np.array([*reviewed], int))
    unseen = judged & ~np.isin(copies.stand_ins, copies.stand_ins[seen])
    flagged = np.zeros(len(scores), bool)
    if "issue" in scores.table.column_names:
        flagged = unseen & (
            scores.equals("issue", "mislabeled") | scores.equals("issue", "outlier")
        )
    ranked = sorted(scores.classes, key=lambda name: figures[name]["mean_score"])
    shown = set(ranked[: MAX_PICTURES // len(ROWS)])
    maximum = min(MAX_PER_ROW, MAX_PICTURES // (len(ROWS) * len(shown)))
    order = np.split(np.lexsort((-values, labels)), np.cumsum(np.bincount(labels))[:-1])
    by_class = {
        name: rows for name, rows in zip(scores.classes, order, strict=True) if name in shown
    }
    chosen = [_choose(rows[unseen[rows]], values, maximum) for rows in by_class.values()]
    usual = np.concatenate([part for parts in chosen for part in parts])
    flagged[usual] = False
    room = MAX_PICTURES - len(usual)
    more = _shared([rows[flagged[rows]][::-1] for rows in by_class.values()], room)
    room -= sum(map(len, more))
    marked = _shared([rows[seen[rows]] for rows in by_class.values()], room)

    fields = [name for name in Picture.__annotations__ if name in scores.table.column_names]
    table = scores.table.select(fields).append_column("given", packed["web"].table["label"])
    table, verified, sheets = table.combine_chunks(), _verified(packed, shown), dict[str, Sheet]()
    for at, (name, rows) in enumerate(by_class.items()):
        best, doubtful, worst = chosen[at]
        parts = (best, doubtful, np.append(worst, more[at]), marked[at])
        pictures = {
            title: [Picture(**row) for row in table.take(part).to_pylist()]
            for title, part in zip((*ROWS, "reviewed"), parts, strict=True)
        }
        bars = histogram(values[rows[judged[rows]]], 20)
        sheets[name] = Sheet(at, bars, pictures, verified.get(name, []))
    return sheets, int(flagged.sum()) - sum(map(len, more))


def _shared(wanted: list[np.ndarray], room: int) -> list[np.ndarray]:
    """Cut the longest lists, until all together fit in `room`."""
    parts = [*wanted]
    for done, at in enumerate(np.argsort([*map(len, wanted)])):
        parts[at] = wanted[at][: room // (len(wanted) - done)]
        room -= len(parts[at])
    return parts


def _verified(packed: Splits, classes: Collection[str]) -> dict[str, list[Picture]]:
    if not isinstance(clean := packed.get("clean"), Manifest):
        return {}
    count, found = min(MAX_VERIFIED, MAX_ALL_VERIFIED // len(classes)), {}
    for name in classes if count else ():
        rows = clean.table.filter(clean.equals("label", name))[:count].to_pylist()
        found[name] = [Picture(row["id"], row["source"], name, role="clean") for row in rows]
    return found


def _choose(rows: np.ndarray, values: np.ndarray, maximum: int) -> tuple[np.ndarray, ...]:
    """From rows by falling score: the first, those of the rest nearest to 0.5, and the last."""
    best, worst = (min(maximum, (len(rows) + spare) // len(ROWS)) for spare in (2, 1))
    rest = rows[best : len(rows) - worst]
    nearest = np.argsort(np.abs(values[rest] - 0.5), kind="stable")[:maximum]
    return rows[:best], rest[np.sort(nearest)], rows[::-1][:worst]


def duplicate_sheets(packed: Splits, copies: Copies) -> list[Group]:
    """Return the largest groups of duplicates that hold a web image."""
    numbers, sizes = np.unique(
        copies.sets["web"].table["duplicate_group"].drop_null().to_numpy(), return_counts=True
    )
    largest = numbers[np.argsort(-sizes, kind="stable")[:MAX_GROUPS]]
    members: dict[int, list[Picture]] = {number: [] for number in largest.tolist()}
    # The few clean and test images come first, since they are why a group matters most.
    for role, samples in sorted(copies.sets.items(), key=lambda item: item[0] == "web"):
        is_shown = pc.is_in(samples.table["duplicate_group"], pa.array(largest))
        for row in samples.table.filter(is_shown).to_pylist():
            picture = Picture(row["id"], row["source"], row["label"], role=role)
            members[row["duplicate_group"]].append(picture)
    return [Group(len(found), found[:MAX_MEMBERS]) for found in members.values()]
