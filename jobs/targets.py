"""Checking a folder before anything is written to it."""

from collections.abc import Iterable
from pathlib import Path

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.locations import Location, lineage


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
