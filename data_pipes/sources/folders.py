"""A folder per class: on disk, at a URL or in a zip. A zip counts as a folder at any level."""

import os
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from weakshot.core.errors import UsageError
from weakshot.data_pipes.images.errors import UNREADABLE
from weakshot.data_pipes.samples import Skipped
from weakshot.data_pipes.sources.listing import (
    Entry,
    Listing,
    class_name,
    is_hidden,
    printable,
    sorted_listing,
)
from weakshot.data_pipes.sources.zips import Found, is_zip, walk_zip
from weakshot.data_pipes.storage.locations import Location, lineage, stat
from weakshot.data_pipes.storage.remote import CONNECTIONS, Remote, Stat


def list_folder(root: Location, *, labelled: bool = True) -> Listing:
    """List the files under `root`, each labelled by the top-level folder that it lies in.

    Files may lie at any depth. Those directly in `root` are skipped, unless `labelled` is false.
    Raises `UsageError` if no file is left.
    """
    entries, skipped = [], []

    @cache
    def label_of(folder: str) -> str:
        return sys.intern(class_name(folder[:-4] if is_zip(folder) else folder))

    for path, (size, version), problem, member in _files(root):
        folder, nested, _ = path.partition("/")
        problem = problem or ("hidden or system file" if is_hidden(path) else "")
        if labelled and not nested:
            problem = problem or "not in a class folder"
        if problem:
            skipped.append(Skipped(printable(path), problem))
        else:
            entries.append(Entry(path, label_of(folder) if labelled else "", size, version, member))
    if not entries:
        where = f"class folders. Put each class's images in {root / 'CLASS'}" if labelled else "it"
        cause = f" ({skipped[0].source}: {skipped[0].reason})" if skipped else ""
        raise UsageError(f"{root} has no images in {where}{cause}.")
    return sorted_listing(root, entries, skipped)


def enclosing_zip(location: Location) -> Location | None:
    """Return the zip file that `location` is or lies within, or None."""
    return next((up for up in lineage(location) if is_zip(up.name) and up.is_file()), None)


def _files(root: Location) -> Iterable[Found]:
    if archive := enclosing_zip(root):
        return _in_zip(archive, str(root)[len(str(archive)) + 1 :])
    walk = _walk_remote(root) if isinstance(root, Remote) else _walk(root)
    return _opening_zips(root, walk)


def _opening_zips(root: Location, files: Iterable[Found]) -> Iterator[Found]:
    for found in files:
        if is_zip(found.path) and not found.problem and not is_hidden(found.path):
            try:
                yield from walk_zip(root / found.path, found.stat.stamp, found.path)
            except PermissionError as error:
                yield Found(found.path, problem=f"{UNREADABLE}: {error.strerror}")
        else:
            yield found


def _in_zip(archive: Location, inner: str) -> list[Found]:
    files = walk_zip(archive, stat(archive).stamp, "")
    if files and not files[0].path:
        raise UsageError(f"{archive} is {files[0].problem}. Download or copy it again.")
    # Zipping a folder wraps everything in that folder.
    paths = [found.path for found in files if not found.problem and not is_hidden(found.path)]
    tops = {path.partition("/")[0] for path in paths if "/" in path}
    wrapped = len(tops) == 1 and any(path.count("/") > 1 for path in paths)
    wrapper = f"{tops.pop()}/" if wrapped else ""
    files = [found._replace(path=found.path.removeprefix(wrapper)) for found in files]
    prefix = (f"{inner}/" if inner else "").removeprefix(wrapper)
    return [f._replace(path=f.path[len(prefix) :]) for f in files if f.path.startswith(prefix)]


def _walk_remote(root: Remote) -> Iterator[Found]:
    top = root.children()
    yield from (Found(name, found) for name, found in top.items() if found)
    folders = [name for name, found in top.items() if found is None]
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        listings = pool.map(lambda name: (root / name).descendants(), folders)
        for folder, files in zip(folders, listings, strict=True):
            yield from (Found(f"{folder}/{name}", found) for name, found in files.items())


def _walk(root: Path) -> Iterator[Found]:
    """Every file, following links. There is no recursion, since folders nest deeper than calls."""
    waiting: list[tuple[str, frozenset[tuple[int, int]]]] = [("", frozenset())]
    while waiting:
        prefix, ancestors = waiting.pop()
        try:
            found = (root / prefix).stat()
            if (identity := (found.st_dev, found.st_ino)) in ancestors:
                raise OSError(0, "a link to a folder that holds it")
            children = list(os.scandir(root / prefix))
        except OSError as error:
            yield Found(prefix.rstrip("/"), problem=f"cannot be listed: {error.strerror}")
            continue
        # Some FUSE mounts give every folder the inode 0.
        ancestors |= {identity} if found.st_ino else set()
        while children:  # Each holds its stat once asked, so let go of them one by one.
            child = children.pop()
            path = prefix + child.name
            try:
                if child.is_dir():
                    waiting.append((f"{path}/", ancestors))
                else:
                    found = child.stat()
                    problem = "" if child.is_file() else "not a regular file"
                    yield Found(path, Stat(found.st_size, str(found.st_mtime_ns)), problem)
            except OSError as error:
                yield Found(path, problem=f"{UNREADABLE}: {error.strerror}")
