"""Checking a folder before anything is written to it."""

from collections.abc import Iterable
from pathlib import Path

from weakshot.core.errors import UsageError


def check_target(flag: str, target: Path, sources: Iterable[Path]) -> None:
    """Refuse a folder to write in that is a file, or that would become part of a source."""
    nearest = next(path for path in (target, *target.parents) if path.exists())
    if not nearest.is_dir():
        raise UsageError(f"{flag} {target} must be a folder, but {nearest} is a file.")
    for source in sources:
        if target.is_relative_to(source):
            raise UsageError(
                f"{flag} {target} lies inside the source {source}. Choose a folder outside."
            )
