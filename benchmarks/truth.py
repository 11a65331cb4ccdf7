"""A task's truth.csv, which says which web images are wrong."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from weakshot.core.errors import UsageError
from weakshot.data_pipes.sources.rows import column_key, read_rows

COLUMNS = ("path", "given", "true")


def wrong_labels(task: Path) -> dict[str, bool]:
    """By path from the task's folder."""
    header, rows = read_rows(task / "truth.csv", COLUMNS[:1])
    keys = [*map(column_key, header)]
    if not set(COLUMNS) <= set(keys):
        raise UsageError(f"{task / 'truth.csv'} needs the columns {', '.join(COLUMNS)}.")
    named = (dict(zip(keys, cells, strict=False)) for _, cells in rows)
    return {r["path"].replace("\\", "/"): r.get("given") != r.get("true") for r in named}


def wrong_sources(truth: Mapping[str, bool], sources: Sequence[str]) -> np.ndarray:
    try:
        return np.array([truth[f"web/{source}"] for source in sources])
    except KeyError as error:
        raise UsageError(f"truth.csv has no row for {error}.") from None
