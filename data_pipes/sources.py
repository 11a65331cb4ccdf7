"""Listing a source: which files it has, and the label that each is filed under."""

import hashlib
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from weakshot.core.errors import UsageError

UNREADABLE = "cannot be read"
"""How the reason starts when the fault lies with the storage, and may pass."""


class Entry(NamedTuple):
    source: str
    """The path within the source, with forward slashes."""
    label: str
    stamp: str
    """Changes when the file does."""


class Skipped(NamedTuple):
    source: str
    reason: str


@dataclass(frozen=True)
class Listing:
    """Every file under `root` is in `entries` or `skipped`, both sorted by path."""

    root: Path
    entries: list[Entry]
    skipped: list[Skipped]

    @cached_property
    def classes(self) -> list[str]:
        return sorted({entry.label for entry in self.entries})

    @cached_property
    def fingerprint(self) -> str:
        # Two folders can agree in every name, size and time, so the place counts too.
        digest = hashlib.sha256(os.fsencode(self.root.resolve()))
        for row in (*self.entries, *self.skipped):
            digest.update(ascii(row).encode())
        return digest.hexdigest()[:20]


def list_folder(root: Path, *, labelled: bool = True) -> Listing:
    """List a folder per class, at any depth. Unlabelled, loose files and a lone file count too."""
    if not labelled and root.is_file():
        return Listing(root.parent, [Entry(root.name, "", "")], [])
    if not root.is_dir():
        problem = "is a file" if root.exists() else "does not exist"
        wanted = (
            "a folder with a subfolder of images per class" if labelled else "an image or a folder"
        )
        raise UsageError(f"{root} {problem}. Give {wanted}.")
    entries, skipped = [], []
    for source, stamp, problem in _walk(root, "", frozenset()):
        folder, nested, _ = source.partition("/")
        if labelled and not nested:
            problem = problem or "not in a class folder"
        if problem:
            skipped.append(Skipped(printable(source), problem))
        else:
            # macOS stores accents decomposed, so the same class can be spelt in two ways.
            label = unicodedata.normalize("NFC", printable(folder)) if labelled else ""
            entries.append(Entry(source, label, stamp))
    if not entries:
        where = f"class folders. Put each class's images in {root / 'CLASS'}" if labelled else "it"
        raise UsageError(f"{root} has no images in {where}.")
    return Listing(root, sorted(entries), sorted(skipped))


def printable(name: str) -> str:
    """A file name as valid text, with any byte that is not UTF-8 written as \\xNN."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def _walk(
    folder: Path, prefix: str, ancestors: frozenset[Path], problem: str = ""
) -> Iterator[tuple[str, str, str]]:
    """Yield (path, stamp, problem) for each file, following links."""
    real = folder.resolve()
    try:
        if real in ancestors:
            raise OSError(0, "a link to a folder that holds it")
        children = list(os.scandir(folder))
    except OSError as error:
        yield prefix.rstrip("/"), "", f"cannot be listed: {error.strerror}"
        return
    for child in children:
        hidden = child.name.startswith(".") or child.name == "__MACOSX"
        reason = problem or ("hidden or system file" if hidden else "")
        source = prefix + child.name
        try:
            if child.is_dir():
                yield from _walk(Path(child.path), f"{source}/", ancestors | {real}, reason)
            else:
                stat = child.stat()
                reason = reason or ("" if child.is_file() else "not a regular file")
                yield source, f"{stat.st_size}:{stat.st_mtime_ns}", reason
        except OSError as error:
            yield source, "", f"{UNREADABLE}: {error.strerror}"
