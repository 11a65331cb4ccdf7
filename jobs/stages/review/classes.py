"""Merging and dropping classes, as a review asks. The user's files stay as they are."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from weakshot.core.errors import UsageError
from weakshot.data_pipes.samples import IDENTITY, Samples, with_labels
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.stages.copies import Copies
from weakshot.jobs.stages.scores import Scores
from weakshot.jobs.stages.subsets import Part, assemble

Fates = Mapping[str, str | None]
"""From a merged class to the class that it joins, and from a dropped one to None."""


def with_class_verdicts(context: RunContext, splits: Splits, fates: Fates) -> Splits:
    """Rename the merged classes in every set, and take the dropped ones out.

    The images of a merged class are judged like any others. An image that the user moved out of a
    dropped class stays, under its new label.
    """
    if not fates:
        return splits
    verified = {key: name and fates.get(name, name) for key, name in splits.verified.items()}
    for role, samples in splits.items():
        if fates.keys().isdisjoint(samples.classes):
            continue
        names = np.array([fates.get(name, name) or "" for name in samples.classes], object)
        labels = names[samples.labels(samples.classes)]
        if role == "web":
            for row, key in zip(samples.rows_at(list(verified)), list(verified), strict=True):
                labels[row] = labels[row] or verified[key] or ""
                if not labels[row]:
                    del verified[key]
        if not (kept := labels != "").any():
            raise UsageError(f"The review drops every class of --{role}. Withdraw one verdict.")
        edited = assemble(context, role, [Part(samples, kept, labels[kept])])
        splits = splits.with_set(role, edited)
    withheld = splits.withheld[np.isin(splits.withheld, splits["web"].column("id"))]
    dropped = [*fates.values()].count(None)
    context.note(f"The review merges {len(fates) - dropped:,} classes, and drops {dropped:,}.")
    return replace(splits, verified=verified, withheld=withheld)


def with_dropped(scores: Scores, copies: Copies, fates: Fates) -> tuple[Scores, Copies]:
    """Give the images of dropped classes their rows again, and the merged ones their new label."""
    if not fates:
        return scores, copies
    merges = {old: new for old, new in fates.items() if new}
    web = Samples(with_labels(copies.sets["web"].table, merges))
    judged = Samples(web.table.select(IDENTITY).filter(copies.stand_ins == web.column("id")))
    found = scores.table.take(pc.index_in(judged.table["id"], scores.table["id"].combine_chunks()))
    dropped = pa.array(judged.labels(sorted(fates.keys() - merges.keys())) >= 0)
    suggested = pa.nulls(len(judged), pa.large_string())
    if "suggested_label" in found.column_names:
        suggested = found["suggested_label"]
    columns = {
        "score": pc.if_else(dropped, pa.scalar(0, pa.float32()), found["score"]),
        "weight": found["weight"].fill_null(0),
        "suggested_label": pc.if_else(dropped, found["label"], suggested),
    }
    if "issue" in found.column_names:
        issue = pc.if_else(found["id"].is_valid(), "mislabeled", "outlier")
        columns["issue"] = pc.if_else(dropped, issue, found["issue"])
    table = judged.table
    for name, values in columns.items():
        table = table.append_column(name, values)
    return replace(scores, table=table), replace(copies, sets=copies.sets | {"web": web})
