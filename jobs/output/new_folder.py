"""Filling a new folder with files that are named after users' classes."""

import re
import shutil
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.files import replacing
from weakshot.data_pipes.storage.locations import Location, remove_tree

_UNSAFE = re.compile(r'[\x00-\x1f<>:"/\\|?*]|^[.]|[. ]$')
_MAX_NAME_BYTES = 200
"""File systems allow 255, and a number and an extension may follow."""


@contextmanager
def staged(out: Location) -> Iterator[Location]:
    """Yield a folder whose files end up in `out`, which must be new or empty.

    If the block fails, `out` is left empty.
    """
    if not isinstance(out, Path):  # Object storage cannot rename.
        try:
            yield out
        except BaseException:
            with suppress(OSError):
                remove_tree(out)
            raise
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".weakshot-", dir=out if out.is_dir() else out.parent))
    try:
        yield scratch
        out.mkdir(exist_ok=True)
        for part in scratch.iterdir():
            check_absent(out / part.name)
        for part in scratch.iterdir():
            part.rename(out / part.name)
    finally:
        shutil.rmtree(scratch)


def check_absent(path: Location) -> None:
    """Call this just before writing to a path that was free when hours of work began."""
    if path.exists():
        raise UsageError(
            f"{path} has appeared meanwhile, and is left as it is. Choose a new --out."
        )


def fresh_path(folder: str, stem: str, extension: str, taken: set[str]) -> str:
    """Return a relative path that is legal on any file system, and add it to `taken`.

    Args:
        folder: A prefix that ends in a slash, or "".
        stem: The wanted name. Unsafe characters are replaced, and a number follows if it is taken.
        extension: With its dot, or "" for a folder.
        taken: The paths so far, ignoring case and Unicode form, as some file systems do.
    """
    stem = stem.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    tried = (stem + (f"-{number}" if number > 1 else "") + extension for number in count(1))
    paths = (folder + _UNSAFE.sub("_", name) for name in tried)
    path = next(path for path in paths if _key(path) not in taken)
    taken.add(_key(path))
    return path


def _key(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


def write_file(path: Location, data: bytes) -> None:
    """Write one file of a `staged` folder, making its parent folder if need be."""
    if isinstance(path, Path):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
    else:
        with replacing(path) as scratch:
            scratch.write_bytes(data)
