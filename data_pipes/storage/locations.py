"""A location is a local path or a URL. These functions treat both alike."""

import io
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.remote import Remote, Stat

Location = Path | Remote

STREAM_BYTES = 8 << 20
"""One request of a file that is read from end to end."""
_URL = re.compile(r"[A-Za-z][\w+.-]+://")
_USER = re.compile(r"(?<=://)[^/]*:.*@")
_SIGNED = re.compile(r"(?i)\?(.*&)?[\w-]*(sig|token|key|credential|secret|passw|auth)[\w-]*=.*")


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def without_secrets(text: str) -> str:
    """Replace a URL's password and any signed query by "...". A path is returned as it is."""
    return _SIGNED.sub("?...", _USER.sub("...@", text)) if is_url(text) else text


def locate(value: str | os.PathLike[str] | Remote, origin: Path | None = None) -> Location:
    """Turn what a user typed into an absolute `Path` or a `Remote`.

    Relative paths count from `origin`, or the working folder. A URL that holds credentials raises
    `UsageError`.
    """
    text = str(value)
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    if not is_url(text):
        return ((origin or Path()) / Path(text).expanduser()).resolve()
    if (shown := without_secrets(text)) != text:
        raise UsageError(
            f"{shown} holds credentials, which would be stored with the run. Take them out, and "
            "put them in the environment."
        )
    protocol, _, rest = text.partition("://")
    return Remote(f"{protocol.lower()}://{rest.rstrip('/')}")


def stat(file: Location) -> Stat:
    """Return a file's size, and a version that changes when the file does."""
    if isinstance(file, Remote):
        return file.stat()
    found = file.stat()
    return Stat(found.st_size, str(found.st_mtime_ns))


def children(folder: Location) -> dict[str, bool]:
    """The names directly in a folder, and whether each is a folder."""
    if isinstance(folder, Remote):
        return {name: found is None for name, found in folder.children().items()}
    return {child.name: child.is_dir() for child in os.scandir(folder)}


def lineage(location: Location) -> Iterator[Location]:
    """The location, then each folder above it."""
    yield location
    while location.parent != location:
        yield (location := location.parent)


def remove_tree(folder: Location) -> None:
    """Delete a folder and all that it holds, if it exists."""
    if isinstance(folder, Remote):
        for name in folder.descendants():
            (folder / name).unlink()
    elif folder.exists():
        shutil.rmtree(folder)


def read_range(file: Location, start: int, length: int) -> bytes:
    """Read exactly `length` bytes from the offset `start`, and raise if the file is shorter."""
    if isinstance(file, Remote):
        return file.read_range(start, length)
    with file.open("rb") as opened:
        opened.seek(start)
        if len(data := opened.read(length)) < length:
            raise UsageError(
                f"{file} is cut short. Restore it, or delete its folder and run again."
            )
    return data


def open_binary(file: Location, buffer: int = STREAM_BYTES) -> BinaryIO:
    """A seekable reader. At a URL it fetches `buffer` bytes a request, each with its retries."""
    if isinstance(file, Remote):
        return io.BufferedReader(_Ranges(file), buffer)
    return file.open("rb")


class _Ranges(io.RawIOBase):
    """A raw stream over a remote file, in which each read is one range request."""

    def __init__(self, file: Remote) -> None:
        self._file, self._size, self._at = file, file.stat().size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, target: Any) -> int:
        data = self._take(len(target))
        target[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, maximum: int) -> bytes:
        data = self._file.read_range(self._at, max(0, min(maximum, self._size - self._at)))
        self._at += len(data)
        return data
