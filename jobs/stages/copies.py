"""What a run does about duplicates, before and after any method judges the images.

Copies inflate every measure of how typical an image is, so a method sees one of each in a class.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from weakshot.core.errors import UsageError, some
from weakshot.core.scoring.duplicates.sketches import exact_copies
from weakshot.data_pipes.samples import IDENTITY, Samples, with_column
from weakshot.jobs.config import Config
from weakshot.jobs.inputs.review import Mark, check_agreement
from weakshot.jobs.pipeline import EVALUATION_ROLES, RunContext, SkippedFile, Splits, training_roles
from weakshot.jobs.stages.duplicates import AllSets, blank_rows, group_copies, join_edits
from weakshot.jobs.stages.scores import Scores, train_labels
from weakshot.jobs.stages.subsets import keep_rows

DUPLICATE_COLUMNS = ("duplicate_group", "set", "input", "source", "label")
COPIES_NOTE = "See duplicates.csv."
"""Ends the note on copies. The report leaves that note out, since it has a count of its own."""


@dataclass(frozen=True)
class Copies:
    """What `remove_copies` found, for spreading a method's scores back over all web images."""

    sets: dict[str, Samples]
    """Every image as it was given, with its `duplicate_group`."""
    stand_ins: np.ndarray
    """For each web image, the id of the copy that is judged in its place."""
    placeholders: np.ndarray
    """The ids of the judged web images that are placeholders or rows of zeros."""
    withheld: np.ndarray
    """The ids of those, and of the judged web images that are copies of test or validation ones."""
    metrics: dict[str, int]
    """The entry `duplicates` of metrics.json."""

    def overruled(self, scores: Scores) -> Scores:
        """Return a method's scores with placeholders scored 0, and withheld images weighted 0."""
        table = scores.table
        for name, ids in (("score", self.placeholders), ("weight", self.withheld)):
            table = with_column(table, name, scores.column(name) * ~scores.among(ids))
        if "issue" in table.column_names:
            placeholders = scores.among(self.placeholders)
            table = _with_issue(table, placeholders, "outlier")
            table = _with_issue(table, scores.among(self.withheld))
            suggested = pc.if_else(placeholders, None, table["suggested_label"])
            table = with_column(table, "suggested_label", suggested.combine_chunks())
        return replace(scores, table=table)

    def everyone(self, scores: Scores) -> pa.Table:
        """Return a row for each web image. A copy has its stand-in's score, and no weight."""
        web = self.sets["web"]
        rows = scores.rows_at(self.stand_ins)
        table = web.table.select(IDENTITY).append_column("score", scores.table["score"].take(rows))
        copied = self.stand_ins != web.column("id")
        table = table.append_column("weight", pa.array(scores.column("weight")[rows] * ~copied))
        for name in filter(scores.table.column_names.__contains__, ("issue", "suggested_label")):
            table = table.append_column(name, scores.table[name].take(rows))
        if "issue" in table.column_names:
            table = _with_issue(table, copied)
        table = table.append_column("duplicate_group", web.table["duplicate_group"])
        return table.append_column("train_label", train_labels(table))

    def rows(self, origins: Mapping[str, Samples]) -> Iterator[tuple[Any, ...]]:
        """Yield DUPLICATE_COLUMNS for every image that has a copy, group by group.

        `origins` is `Splits.origins`.
        """
        parts = []
        for role, samples in self.sets.items():
            kept = samples.table["duplicate_group"].is_valid()
            copied = Samples(samples.table.filter(kept))
            roles = pa.repeat(role, len(copied))
            parts.append(with_inputs(copied.table, origins[role]).append_column("set", roles))
        table = pa.concat_tables(parts).sort_by("duplicate_group").select(DUPLICATE_COLUMNS)
        for batch in table.to_batches(1 << 16):
            yield from zip(*batch.to_pydict().values(), strict=True)


def _with_issue(table: pa.Table, mask: np.ndarray, issue: str = "duplicate") -> pa.Table:
    """A wrong label matters more than being a copy, so `duplicate` replaces only `ok`."""
    chosen = pc.and_(mask, pc.equal(table["issue"], "ok")) if issue == "duplicate" else mask
    return with_column(table, "issue", pc.if_else(chosen, issue, table["issue"]).combine_chunks())


def with_inputs(table: pa.Table, origins: Samples) -> pa.Table:
    """Add the SRC that holds each image, since two sources may have the same paths."""
    inputs = origins.table["input"].take(origins.rows_of(Samples(table)))
    return table.append_column("input", inputs.cast(pa.large_string()))


def remove_copies(
    context: RunContext, splits: Splits, config: Config, marks: Mapping[int, Mark] = {}
) -> tuple[Splits, Copies]:
    """Leave one copy a class in the web set, and keep test images and placeholders from training.

    Args:
        context: Runs the searches for copies, and gets the notes.
        splits: The sets as they were packed.
        config: Its `duplicates` section says what to do about each kind.
        marks: The user's verdicts by image id, which pass to the copies that are left.

    Returns:
        The splits with their `groups`, `withheld` and `verified` filled in, and the `Copies` that
        later spread the scores to every image.
    """
    settings, given, web = config.duplicates, AllSets(splits.sets), splits["web"]
    copies = group_copies(context, given)
    pictures, ids = given.by_role(copies)["web"], web.column("id")
    stand_ins = _stand_ins(web, pictures) if settings.collapse else np.arange(len(web))
    judged = stand_ins == np.arange(len(web))

    # A picture that the user has vouched for is no placeholder, however often it occurs.
    marked = web.rows_at(list(marks))
    verified = _verified(ids[stand_ins[marked]], marks.values())
    vouched = [pictures[marked[[mark.verdict != "wrong" for mark in marks.values()]]]]
    vouched += [given.by_role(copies).get("clean", pictures[:0])]
    is_frequent = np.bincount(pictures)[pictures] >= (settings.placeholder or np.inf)
    repeated = is_frequent & ~np.isin(pictures, np.concatenate(vouched))
    blanks = _blanks(context, splits)
    placeholders = repeated | blanks["web"]

    def barred_by(groups: np.ndarray) -> dict[str, np.ndarray]:
        barred = _test_copies(given, groups) if not settings.keep_test_copies else {}
        barred = {role: barred.get(role, np.zeros(len(s), bool)) for role, s in given.sets.items()}
        _check_remainder(context, config, given, barred, placeholders)
        return barred

    barred_by(copies)  # This may refuse the run, which is best done before embedding.
    splits = keep_rows(context, splits, "web", judged)
    groups = join_edits(context, splits, config, given, copies)
    barred, numbered = barred_by(groups), _with_groups(given, groups)
    withheld = ids[judged & (barred["web"] | placeholders)]
    splits = replace(splits, groups=numbered, withheld=withheld, verified=verified)
    metrics = {
        "copies": len(pictures) - len(np.unique(pictures)),
        "test_copies": sum(int(mask.sum()) for mask in _test_copies(given, groups).values()),
        "placeholder_copies": int(repeated.sum()),
    }
    _note(context, config, metrics, web.table["source"].filter(repeated))
    for role in ("base", "clean"):
        if role in splits:
            splits = _without(context, splits, role, barred[role], blanks[role])
    return splits, Copies(numbered, ids[stand_ins], ids[judged & placeholders], withheld, metrics)


def _blanks(context: RunContext, splits: Splits) -> dict[str, np.ndarray]:
    """By role, the rows that are all zeros. Centring would make them a direction like any other."""
    masks = {role: blank_rows(samples) for role, samples in splits.items()}
    fates = {
        "web": "score 0 and stay out of training",
        "base": "are skipped",
        "clean": "are skipped",
    }
    for role, mask in masks.items():
        if mask.all():
            raise UsageError(f"Every {role} row is all zeros. Extract the features again.")
        if mask.any():
            first = splits[role].table["source"].filter(mask)[0]
            fate = fates.get(role, "still count")
            context.note(
                f"{mask.sum():,} {role} rows, such as row {first}, are all zeros. They {fate}."
            )
    return masks


def _test_copies(given: AllSets, groups: np.ndarray) -> dict[str, np.ndarray]:
    """For each set that may train, which of its images share a group with an evaluated one."""
    by_role, is_tested = given.by_role(groups), np.zeros(len(groups), bool)
    for role in filter(by_role.__contains__, EVALUATION_ROLES):
        is_tested[by_role.pop(role)] = True
    return {role: is_tested[numbers] for role, numbers in by_role.items()}


def _verified(ids: np.ndarray, marks: Iterable[Mark]) -> dict[int, str | None]:
    first: dict[int, Mark] = {}
    for key, mark in zip(ids.tolist(), marks, strict=True):
        check_agreement(first.setdefault(key, mark), mark)
    return {key: mark.true_label for key, mark in first.items()}


def _with_groups(given: AllSets, leaders: np.ndarray) -> dict[str, Samples]:
    """Groups are numbered from 1, and an image with no copy has none."""
    # By first appearance, so that the numbers do not depend on which image leads.
    firsts = exact_copies(leaders)
    groups, shared = given.by_role(firsts), np.bincount(firsts) > 1
    numbers, marked = np.cumsum(shared), {}
    for role, samples in given.sets.items():
        column = pa.array(numbers[groups[role]], mask=~shared[groups[role]])
        marked[role] = Samples(
            samples.table.select(IDENTITY).append_column("duplicate_group", column)
        )
    return marked


def _stand_ins(web: Samples, groups: np.ndarray) -> np.ndarray:
    """For each row, the row of its largest copy within its class."""
    order = np.arange(len(web))
    if "width" in web.table.column_names:
        order = np.argsort(-web.column("width").astype(np.int64), kind="stable")
    keys = groups * len(web.classes) + web.labels(web.classes)
    distinct, firsts = np.unique(keys[order], return_index=True)
    return order[firsts][np.searchsorted(distinct, keys)]


def _without(
    context: RunContext, splits: Splits, role: str, copied: np.ndarray, blank: np.ndarray
) -> Splits:
    """Move a clean set's unusable rows to the skipped files."""
    if not (unused := copied | blank).any():
        return splits
    if unused.all():
        raise UsageError(f"Every --{role} row is all zeros, or is a test or validation row too.")
    rows = with_inputs(splits[role].table.filter(unused), splits.origins[role]).to_pylist()
    reasons = np.where(blank[unused], "all zeros", "a copy of a test or validation image").tolist()
    skipped = [
        SkippedFile(r["source"], why, r["input"]) for r, why in zip(rows, reasons, strict=True)
    ]
    splits = keep_rows(context, splits, role, ~unused)
    return replace(splits, skipped=(*splits.skipped, *skipped))


def _check_remainder(
    context: RunContext,
    config: Config,
    sets: AllSets,
    barred: dict[str, np.ndarray],
    placeholders: np.ndarray,
) -> None:
    """Refuse the run, or add a note, if a set or a class has no image left to train on."""
    for role in barred.keys() - EVALUATION_ROLES:
        if barred[role].all():
            raise UsageError(
                f"Every --{role} image is also a test or validation image, and those stay out of "
                "training. Give other images, or --set duplicates.keep_test_copies=true."
            )
    given, left = set(), set()
    for role in training_roles(config, sets.sets):
        samples = sets.sets[role]
        unused = barred[role] | placeholders if role == "web" else barred[role]
        given |= set(samples.classes)
        left |= set(Samples(samples.table.select(["label"]).filter(~unused)).classes)
    if emptied := given - left:
        problem = f"The images of {some(emptied)} are all placeholders or copies of test images"
        if len(left) < 2:
            raise UsageError(f"{problem}. Add others, or change the `duplicates` settings.")
        context.note(f"{problem}, so nothing is learnt about them.")


def _note(
    context: RunContext, config: Config, counts: dict[str, int], placeholders: pa.ChunkedArray
) -> None:
    settings = config.duplicates
    if counts["copies"]:
        fate = ", and count once in their class" * settings.collapse
        context.note(f"{counts['copies']:,} web images are copies of others{fate}. {COPIES_NOTE}")
    if counts["test_copies"]:
        fate = "inflate the accuracy" if settings.keep_test_copies else "stay out of training"
        context.note(f"{counts['test_copies']:,} copies of test or validation images {fate}.")
    if len(placeholders):
        context.note(
            f"{len(placeholders):,} web images, such as {placeholders[0]}, are pictures that occur "
            f"{settings.placeholder} times or more, as dead links' placeholders do. They score 0 "
            "and stay out of training."
        )
