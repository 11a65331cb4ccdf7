"""Any task: a folder with web and test, and maybe base, clean, val, truth.csv and groups.csv."""

import re
from functools import partial

from weakshot.core.errors import UsageError
from weakshot.data_pipes.sources.npz import Archive
from weakshot.data_pipes.storage.locations import children
from weakshot.jobs.config import ROLES
from weakshot.jobs.inputs.truth import read_groups, true_labels
from weakshot.jobs.reproduce.datasets.layout import (
    SOURCE_ENDINGS,
    Dataset,
    Known,
    Layout,
    any_source,
)

_NAME = re.compile(
    rf"(?i)({'|'.join(ROLES)})((?<=clean)\d+)?({'|'.join(map(re.escape, SOURCE_ENDINGS))})"
)


def read_task(layout: Layout) -> Dataset:
    """Read a task's folder.

    Shots are drawn from the largest of clean, clean20 and so on. A folder wins over its zip.
    """
    root = layout.root
    found = [match for name in children(root) if (match := _NAME.fullmatch(name))]
    found.sort(key=lambda match: (int(match[2] or 0), -SOURCE_ENDINGS.index(match[3].lower())))
    locations = {match[1].lower(): root / match[0] for match in found}
    if missing := [role for role in ("web", "test") if role not in locations]:
        raise UsageError(
            f"--task {root} has no {' or '.join(missing)}. A task holds web and test, and base or "
            "clean, each a folder per class, a zip, a table or an .npz."
        )
    known = Known(
        true_labels(root) if (root / "truth.csv").is_file() else None,
        read_groups(root / "groups.csv") if (root / "groups.csv").is_file() else None,
    )
    readers = {role: partial(any_source, location) for role, location in locations.items()}
    dataset = Dataset(root.name, readers, known=known, folders=[*locations.values()])
    contents = [dataset.source(role)[0].content for role in locations]
    if len({content.width if isinstance(content, Archive) else None for content in contents}) > 1:
        raise UsageError(f"The sets in {root} must all be images, or all features of one width.")
    return dataset
