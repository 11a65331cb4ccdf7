"""Checking a folder before anything is written to it, and keeping other commands out of it."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.locations import Location, lineage
from weakshot.data_pipes.storage.locks import locked

LOCK = ".weakshot-lock"
RESUBMITTED = "WEAKSHOT_RESUBMITTED"
"""Set for a job that replaces a lost one, which may live on for a minute if it was cut off."""


def exclusively(out: Location) -> AbstractContextManager[None]:
    def refuse(holder: str) -> None:
        raise UsageError(
            f"--out {out} is in use by {holder}. Wait for that to end, or choose another folder."
        )

    return locked(out / LOCK, (lambda holder: None) if RESUBMITTED in os.environ else refuse)


def check_unclaimed(out: Location, marker: str, names: Iterable[str], what: str) -> None:
    """Refuse a folder that lacks `marker`, yet holds files under the `names` that `what` writes."""
    taken = [name for name in names if (out / name).exists()]
    if taken and not (out / marker).exists():
        raise UsageError(
            f"--out {out} is not a weakshot {what}, and a {what} would overwrite its {taken[0]}. "
            "Choose another folder."
        )


def check_target(flag: str, target: Location, sources: Iterable[Location]) -> None:
    """Refuse a folder to write in that is a file, or that would become part of a source."""
    if isinstance(target, Path):
        nearest = next(path for path in lineage(target) if path.exists())
        if not nearest.is_dir():
            raise UsageError(f"{flag} {target} must be a folder, but {nearest} is a file.")
    for source in sources:
        if source in lineage(target):
            raise UsageError(
                f"{flag} {target} lies inside the source {source}. Choose a folder outside."
            )
