"""A line of YFCC100M's metadata, and the classes that its words name."""

import hashlib
import html
import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple
from urllib.parse import unquote_plus

from weakshot.core.errors import UsageError
from weakshot.data_pipes.sources.listing import class_name
from weakshot.data_pipes.sources.text import read_text
from weakshot.data_pipes.storage.locations import Location

# Python's \w leaves out combining marks, which are the vowels of many scripts.
_MARKS = "".join(c for c in map(chr, range(0x300, 0xFE00)) if unicodedata.category(c)[0] == "M")
_WORD = re.compile(rf"[^\W_]+(?:[{_MARKS}]+[^\W_]*)*")
_MARKUP = re.compile(r"</?[a-zA-Z][^<>\0]*>|https?://[^\s\0]+")
_WNID = re.compile(r"(n\d{8})[\s:]+(.+)")
_PLACE = re.compile(r"/[a-z]/(([^/\s]+)\S*)(?:\s+\d+)?")


class Photo(NamedTuple):
    """The fields of one line of the metadata that selection uses."""

    line: int | None
    """Its own line number, which the 23-column release lacks."""
    id: str
    hash: str
    url: str
    texts: list[str]
    """The title, the description and each tag, still URL-encoded."""
    is_video: bool

    def path(self) -> str:
        """Return the photo's path within the `data/images` folder of a copy of the data set."""
        digest = hashlib.md5(self.url.encode(), usedforsecurity=False).digest()
        # The data set's hashes drop each byte's leading zero, so this is not `hexdigest()`.
        name = self.hash or "".join(f"{byte:x}" for byte in digest)
        return f"{name[:3]}/{name[3:6]}/{name}.jpg"


def parse_photo(line: bytes) -> Photo | None:
    """Parse a line of the 23-column or the 25-column release. A malformed one gives None."""
    cells = line.rstrip(b"\r").decode(errors="replace").split("\t")
    if len(cells) == 23:
        cells = ["", cells[0], "", *cells[1:]]
    if len(cells) != 25 or not (cells[0].isdecimal() or not cells[0]):
        return None
    texts = [cells[8], cells[9], *cells[10].split(",")]
    return Photo(
        int(cells[0]) if cells[0] else None, cells[1], cells[2], cells[16], texts, cells[24] != "0"
    )


def words(text: str) -> tuple[str, ...]:
    """Split text into case-folded words, without punctuation."""
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


@dataclass(frozen=True)
class Classes:
    """The classes to select photos for, each with its synonyms."""

    labels: list[str]
    """In the order of their file, which numbers them from 0."""
    names: list[list[tuple[str, ...]]]
    """The words of each class's names."""

    def named_by(self, photo: Photo) -> list[int]:
        """The classes with a name that stands, as whole words, within one of the photo's texts."""
        plain = _MARKUP.sub(" ", html.unescape(unquote_plus("\0".join(photo.texts))))
        if self._by_first_word.keys().isdisjoint(words(plain)):
            return []
        found = set()
        for text in map(words, plain.split("\0")):
            for at, word in enumerate(text):
                for name, number in self._by_first_word.get(word, ()):
                    if text[at : at + len(name)] == name:
                        found.add(number)
        return sorted(found)

    @cached_property
    def _by_first_word(self) -> dict[str, list[tuple[tuple[str, ...], int]]]:
        index: dict[str, list[tuple[tuple[str, ...], int]]] = {}
        for number, names in enumerate(self.names):
            for name in names:
                index.setdefault(name[0], []).append((name, number))
        return index


def read_classes(file: Location) -> Classes:
    """Read a file with one class on each line.

    A line looks like `tench, Tinca tinca`, `n01440764 tench` or `/a/airport_terminal 2`.
    """
    classes = Classes([], [])
    for line in filter(None, map(str.strip, read_text(file).splitlines())):
        found = _WNID.fullmatch(line) or _PLACE.fullmatch(line)
        label, names = found.groups() if found else (re.split("[,;\t]", line)[0].strip('" '), line)
        classes.labels.append(class_name(label))
        classes.names.append([name for name in map(words, re.split("[,;\t]", names)) if name])
        if not (classes.labels[-1] and classes.names[-1]):
            raise UsageError(f"{file} has a line with no class name: {line!r}.")
    if not classes.labels:
        raise UsageError(f"{file} is empty. Write a class name on each line.")
    return classes
