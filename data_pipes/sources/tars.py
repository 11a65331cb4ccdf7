"""Streaming the samples of a WebDataset tar, as other tools and interrupted downloads leave it."""

import gzip
import io
import json
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from weakshot.data_pipes.images.errors import MAX_FILE_BYTES
from weakshot.data_pipes.sources.listing import is_hidden
from weakshot.data_pipes.sources.rows import is_image_name
from weakshot.data_pipes.storage.locations import Location, open_binary

SUFFIXES = (".tar", ".tar.gz", ".tgz")
_TEXTS = ("cls", "txt", "json", "class", "label")
_MAX_TEXT_BYTES = 16 << 20  # Texts are read whole, so a member's claimed size must be bounded.


class DamagedTar(Exception):
    """Raised after the last whole sample."""


class Picture(NamedTuple):
    """An image member of a tar."""

    name: str
    size: int
    offset: int | None
    """Where its bytes lie in the file, unless that is compressed."""
    data: bytes


@dataclass
class Sample:
    """The consecutive members of a tar that share a key. `texts` goes by extension."""

    key: str
    extensions: set[str] = field(default_factory=set)
    image: Picture | None = None
    texts: dict[str, str] = field(default_factory=dict)
    spare: bool = False
    """Whether it is an extra image, such as a mask, under a key that labels another image."""

    def fields(self) -> dict[str, Any]:
        """Parse the sample's JSON member, keeping numbers as text. Bad JSON gives no fields."""
        try:
            found = json.loads(self.texts.get("json", "{}"), parse_int=_Number, parse_float=_Number)
        except (ValueError, RecursionError):
            return {}
        return found if isinstance(found, dict) else {}

    def takes(self, key: str, extension: str) -> bool:
        """Whether the tar's next member belongs to this sample.

        Keys may hold dots, and so may extensions: `a.b.jpg` goes with `a.b.cls` or `a.cls`.
        """
        short, long = sorted((key, self.key), key=len)
        return f"{long}.".startswith(f"{short}.") and extension not in self.extensions


class _Number(str):
    """A JSON number's text."""


def is_text(value: object) -> bool:
    """Whether a value of `Sample.fields` was a JSON string."""
    return type(value) is str


def is_tar(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def read_samples(tar: Location, *, images: bool = True) -> Iterator[Sample]:
    """Stream a tar's samples in order.

    Without `images`, each picture's `data` is empty. If the tar is cut short or damaged,
    `DamagedTar` is raised after the samples before that point.
    """
    sample, pictures = None, list[Picture]()
    try:
        for key, extension, content in _members(tar, images):
            if sample is None or not sample.takes(key, extension):
                yield from _one_for_each(sample, pictures)
                sample, pictures = Sample(key), []
            sample.key = min(sample.key, key, key=len)
            sample.extensions.add(extension)
            if isinstance(content, str):
                sample.texts[extension] = content
            elif content:
                pictures.append(content)
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        yield from _one_for_each(sample, pictures)
        raise DamagedTar(str(error)) from error
    yield from _one_for_each(sample, pictures)


def _one_for_each(sample: Sample | None, pictures: list[Picture]) -> Iterator[Sample]:
    """The shortest name is the sample's image. In a tar of plain files, the rest count too."""
    if sample is not None:
        ordered = iter(sorted(pictures, key=lambda one: len(one.name)))
        sample.image = next(ordered, None)
        yield sample
        yield from (Sample(one.name, image=one, spare=bool(sample.texts)) for one in ordered)


def _members(tar: Location, images: bool) -> Iterator[tuple[str, str, Picture | str | None]]:
    with ExitStack() as stack:
        file: Any = stack.enter_context(open_binary(tar))
        if gzipped := file.peek(2).startswith(b"\x1f\x8b"):
            file = stack.enter_context(io.BufferedReader(gzip.GzipFile(fileobj=file)))
        archive: Any = tarfile.TarFile(fileobj=file, tarinfo=_Header)

        def read(member: tarfile.TarInfo) -> bytes:
            file.seek(member.offset_data)
            if len(data := file.read(member.size)) < member.size:
                raise EOFError(f"it ends within {member.name}")
            return data

        while member := archive.next():
            # tarfile would otherwise keep every header that it has read.
            archive.members.clear()
            name = member.name.removeprefix("./")
            if member.isdir() or is_hidden(name):
                continue
            key, _, extension = name.rpartition(".")
            if "/" in extension or not key:
                key, extension = name, ""
            content: Picture | str | None = None
            if member.isreg() and not member.issparse():
                if is_image_name(name):
                    data = read(member) if images and member.size <= MAX_FILE_BYTES else b""
                    offset = None if gzipped else member.offset_data
                    content = Picture(name, member.size, offset, data)
                elif extension.lower() in _TEXTS and member.size <= _MAX_TEXT_BYTES:
                    content = read(member).decode("utf-8-sig", "backslashreplace")
            yield key, extension.lower(), content


class _Header(tarfile.TarInfo):
    """tarfile takes a cut or a damaged header for the end of the archive. This one objects."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from error

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.type in b"LKxgX" and self.size > _MAX_TEXT_BYTES:  # These are read whole.
            raise tarfile.ReadError("an oversized header")
        return super()._proc_member(archive)  # type: ignore[misc]
