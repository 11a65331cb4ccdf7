"""Checking where a command writes, so that it harms no file of the user's and no other command."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.cache import local_copy
from weakshot.data_pipes.storage.files import file_digest, replacing, write_text
from weakshot.data_pipes.storage.locations import Location, lineage
from weakshot.data_pipes.storage.locks import locked

LOCK = ".weakshot-lock"
RESUBMITTED = "WEAKSHOT_RESUBMITTED"
"""Set for a job that replaces a lost one, which may live on for a minute if it was cut off."""


def exclusively(out: Location) -> AbstractContextManager[None]:
    """Return the lock of an output folder, which refuses the command if another holds it.

    A resubmitted job waits instead, since the holder is the job that it replaces.
    """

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


def is_replaceable(file: Location) -> bool:
    """Whether the file is absent, or is exactly what `replacing_output` last wrote there."""
    return not file.exists() or _digest(file) in _recorded(file)


def check_replaceable(flag: str, file: Location) -> None:
    """Refuse an output file that holds anything but weakshot's own output. `flag` names it."""
    if not is_replaceable(file):
        raise UsageError(
            f"{flag} {file} exists, and is not what this command last wrote there. Choose another "
            "name, or delete it."
        )


@contextmanager
def replacing_output(flag: str, file: Location) -> Iterator[Path]:
    """Yield a scratch file that then replaces `file`, unless the user made or edited that.

    A hidden file beside it records its digest, by which a later command knows it for its own.
    """
    with replacing(file) as scratch:
        yield scratch
        check_replaceable(flag, file)  # The work may have taken hours.
        # The record comes first and holds both, so whichever a kill leaves is still ours.
        write_text(_record(file), f"{file_digest(scratch)} {_digest(file)}\n")


def remove_output(file: Location) -> None:
    """Delete an earlier output of `replacing_output`, unless the user has edited it."""
    if file.exists() and is_replaceable(file):
        file.unlink()
        _record(file).unlink()


def _digest(file: Location) -> str:
    return file_digest(local_copy(file)) if file.is_file() else ""


def _record(file: Location) -> Location:
    return file.parent / f".{file.name}.weakshot"


def _recorded(file: Location) -> list[str]:
    record = _record(file)
    return record.read_bytes().decode(errors="replace").split() if record.is_file() else []
