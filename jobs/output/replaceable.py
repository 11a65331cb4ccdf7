"""Output files that a command may write again, as long as nobody else has written or edited them.

A hidden file beside each one holds the digest of what weakshot wrote.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.cache import local_copy
from weakshot.data_pipes.storage.files import file_digest, replacing, write_text
from weakshot.data_pipes.storage.locations import Location


def is_replaceable(file: Location) -> bool:
    return not file.exists() or _digest(file) in _recorded(file)


def check_replaceable(flag: str, file: Location) -> None:
    if not is_replaceable(file):
        raise UsageError(
            f"{flag} {file} exists, and is not what this command last wrote there. Choose another "
            "name, or delete it."
        )


@contextmanager
def replacing_output(flag: str, file: Location) -> Iterator[Path]:
    """As `replacing`, but only over weakshot's own output."""
    with replacing(file) as scratch:
        yield scratch
        check_replaceable(flag, file)  # The work may have taken hours.
        # The record comes first and holds both, so whichever a kill leaves is still ours.
        write_text(_record(file), f"{file_digest(scratch)} {_digest(file)}\n")


def remove_output(file: Location) -> None:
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
