"""Verdicts on whole classes: rows of a review that have a `label` and no `source`."""

from collections.abc import Collection, Iterable, Mapping

from weakshot.core.errors import UsageError
from weakshot.jobs.inputs.class_names import class_named, spellings
from weakshot.jobs.inputs.review import Mark


def match_class_marks(
    marks: Iterable[Mark], classes: Collection[str]
) -> tuple[dict[str, Mark], list[Mark]]:
    """Return the last verdict on each class, and the kept ones whose classes are gone.

    A mistake in a mark that no run has kept yet raises a `UsageError`.
    """
    applied: dict[str, Mark] = {}
    waiting: dict[str, Mark] = {}
    for mark in marks:
        waiting.pop(mark.label, None)
        if mark.verdict == "none" and mark.label not in classes:
            applied = {name: m for name, m in applied.items() if not spellings(mark.label, [name])}
            continue
        try:
            name = class_named(mark.label, classes, mark.where)
            new = mark.new_label and class_named(mark.new_label, classes, mark.where)
        except UsageError:
            if mark.thumbnail is None:
                raise
            waiting[mark.label] = mark
        else:
            applied[name] = mark._replace(label=name, new_label=new, thumbnail="")
    return {name: m for name, m in applied.items() if m.verdict != "none"}, [*waiting.values()]


def class_fates(marks: Mapping[str, Mark], classes: Collection[str]) -> dict[str, str | None]:
    """Return the class that each merged one ends up in, and None for each that is dropped."""
    fates: dict[str, str | None] = {}
    for name in marks:
        passed, now = set(), name
        while now in marks:
            if now in passed:
                raise UsageError(f"The merges lead from {now!r} back to itself. Withdraw one.")
            passed.add(now)
            now = marks[now].new_label
        fates[name] = now or None
    if fates and len(classes) - len(fates) < 2:
        raise UsageError("Merging and dropping must leave at least two classes.")
    return fates
