"""The node-local cache of remote data, which all of a node's processes share."""

import hashlib
import math
import os
import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, BinaryIO

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.locations import STREAM_BYTES, Location, open_binary
from weakshot.data_pipes.storage.remote import Remote

DEFAULT_GIB = 20
_SWEEPS = 16
"""A process measures the cache each time that it has added this fraction of the limit."""
_unswept: dict[Path, float] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class Cache:
    """A folder of files by key. The least recently used are evicted past `limit` bytes."""

    folder: Path
    limit: int

    def open(self, key: object, fill: Callable[[IO[bytes]], object]) -> BinaryIO:
        """Open the entry for `key`, first calling `fill` to write it if it is absent.

        The key is hashed by its repr. An open entry stays readable after its eviction.
        """
        path = self.path(key)
        with suppress(FileNotFoundError):
            # Eviction goes by the modification time, so this marks the entry as recently used.
            os.utime(path)
            return path.open("rb")
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            written = Path(scratch, "entry")
            with written.open("wb") as file:
                fill(file)
                file.flush()
                os.fsync(file.fileno())
            entry = written.open("rb")
            self._make_room(written.stat().st_size)
            written.replace(path)
        return entry

    def path(self, key: object) -> Path:
        """Return where the entry for `key` lies, whether or not it exists."""
        return self.folder / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.cached"

    def _make_room(self, size: int) -> None:
        """Evict the least recently used entries, leaving room for all until the next sweep."""
        margin = self.limit / _SWEEPS
        with _lock:
            _unswept[self.folder] = _unswept.get(self.folder, math.inf) + size
            if _unswept[self.folder] <= margin:
                return
            _unswept[self.folder], entries, total = 0, [], size + margin
            for path in self.folder.glob("*.cached"):
                with suppress(FileNotFoundError):  # Another process sweeps too.
                    entries.append((path.stat(), path))
            for found, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
                total += found.st_size
                if total > self.limit:
                    path.unlink(missing_ok=True)


def node_cache() -> Cache:
    """Return this node's cache, as WEAKSHOT_CACHE_DIR and WEAKSHOT_CACHE_GIB set it.

    They are environment variables and not settings of a run, since nodes differ in their disks.
    """
    size = os.environ.get("WEAKSHOT_CACHE_GIB") or str(DEFAULT_GIB)
    if not size.replace(".", "", 1).isdecimal():
        raise UsageError(f"WEAKSHOT_CACHE_GIB must be a number such as 20 or 0.5, not {size!r}.")
    folder = os.environ.get("WEAKSHOT_CACHE_DIR") or "~/.cache/weakshot"
    return Cache(Path(folder).expanduser(), int(float(size) * 2**30))


def open_whole(file: Location) -> BinaryIO:
    """Open a file for many small reads. A remote one is first copied whole into the cache."""
    return _copy(file)[0] if isinstance(file, Remote) else file.open("rb")


def local_copy(file: Location) -> Path:
    """Return a local path to the file, for a library that takes only paths.

    A remote file is copied into the cache, so open the path at once, before it can be evicted.
    """
    if not isinstance(file, Remote):
        return file
    entry, path = _copy(file)
    entry.close()
    return path


def named_copy(file: Remote) -> Path:
    """As `local_copy`, for a library that looks for a folder's files by their names."""
    entry, folder = local_copy(file), node_cache().path(file.parent.url).with_suffix(".links")
    folder.mkdir(exist_ok=True)
    # The link is made under a random name and then renamed, so that processes cannot collide.
    (fresh := folder / secrets.token_hex(8)).symlink_to(entry.resolve())
    return fresh.replace(folder / file.name)


def _copy(file: Remote) -> tuple[BinaryIO, Path]:
    def fill(target: IO[bytes]) -> None:
        with open_binary(file) as source:
            shutil.copyfileobj(source, target, 4 * STREAM_BYTES)

    cache, key = node_cache(), (file.url, file.stat())
    return cache.open(key, fill), cache.path(key)
