"""Cutting large text files, even compressed ones, into pieces whose lines can be read apart.

A bzip2 file is a chain of independent blocks that start at any bit. Each is found by its magic
number and decoded as a file of its own. gzip has no such blocks, so a gzip file is one piece.
"""

import bz2
import gzip
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO, NamedTuple

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.locations import Location, open_binary, stat

PIECE_BYTES = 32 << 20
_READ_BYTES = 1 << 20
_MAX_LINE_BYTES = 64 << 20
# bzip2's magic numbers for the start of a block and for the end of a stream.
_BLOCK, _END, _MAGIC_BITS = 0x314159265359, 0x177245385090, 48
_CRC_BITS = 32
_MAX_BLOCK_BYTES = 2 << 20  # Well above any real block, which holds at most 900 kB.


class Piece(NamedTuple):
    """A range of a file's bytes as they are stored, so before any decompression."""

    file: Location
    start: int
    stop: int


def cut(file: Location) -> list[Piece]:
    """Split a file into pieces of PIECE_BYTES. A gzip file stays whole."""
    if not file.is_file():
        raise UsageError(f"{file} does not exist.")
    size = stat(file).size
    step = max(1, size) if file.suffix == ".gz" else PIECE_BYTES
    return [Piece(file, start, min(start + step, size)) for start in range(0, size, step)]


def read_lines(piece: Piece) -> Iterator[bytes]:
    """Yield a piece's lines, such that a file's pieces together give each line exactly once.

    Every piece but the first skips to its first line break, and each reads on to the first line
    break after its end.
    """
    try:
        with open_binary(piece.file) as file:
            rest, begun = b"", piece.start == 0
            for data, is_inside in _chunks(piece, file):
                *lines, rest = (rest + data).split(b"\n")
                if not (is_inside or begun):
                    return
                if lines and not is_inside:
                    yield lines[0]
                    return
                yield from lines[not begun :]
                begun |= bool(lines)
                if len(rest) > _MAX_LINE_BYTES:
                    raise EOFError("it has no line breaks")
            if begun and rest:
                yield rest
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(
            f"{piece.file} is cut short or damaged ({error}). Download it again."
        ) from error


def _chunks(piece: Piece, file: BinaryIO) -> Iterator[tuple[bytes, bool]]:
    """The text from the piece's start to the file's end, and whether each chunk is the piece's."""
    if piece.file.suffix == ".bz2":
        return ((data, at < piece.stop) for at, data in _blocks(file, piece.start))
    if piece.file.suffix == ".gz":
        text = gzip.GzipFile(fileobj=file)
        return ((data, True) for data in iter(lambda: text.read(_READ_BYTES), b""))
    file.seek(piece.start)
    blocks = iter(lambda: file.read(min(_READ_BYTES, piece.stop - file.tell())), b"")
    after = iter(lambda: file.read(_READ_BYTES), b"")
    return chain(((data, True) for data in blocks), ((data, False) for data in after))


def _blocks(file: BinaryIO, start: int) -> Iterator[tuple[int, bytes]]:
    """Each block that begins at or after the byte `start`: that byte, and its text."""
    file.seek(start)
    window, opened, searched, ended = b"", None, 0, start > 0  # Bit positions within the window.
    while data := file.read(_READ_BYTES):
        window += data
        for bit, magic in _magics(window, searched):
            searched, ended = bit + 1, magic == _END
            if opened is not None:
                text = _decode(window, opened, bit)
                if text is None:  # The magic number occurs by chance once in 2^48 bits.
                    if bit - opened > 8 * _MAX_BLOCK_BYTES:
                        raise EOFError(f"a block near byte {start + opened // 8:,} is unreadable")
                    continue
                yield start + opened // 8, text
            opened = bit if magic == _BLOCK else None
        searched = max(searched, 8 * len(window) - _MAGIC_BITS + 1)
        used = (searched if opened is None else opened) // 8
        window, start, searched = window[used:], start + used, searched - 8 * used
        opened = None if opened is None else opened - 8 * used
    if opened is not None or not ended:
        raise EOFError("it has no end marker")


def _magics(window: bytes, first: int) -> list[tuple[int, int]]:
    """Where either magic number starts, from the bit `first`."""
    found = []
    for magic in (_BLOCK, _END):
        for shift in range(8):
            # Whatever the shift, these five bytes lie wholly within the number.
            middle, at = (magic << (8 - shift)).to_bytes(7)[1:6], first // 8
            while (at := window.find(middle, at + 1)) > 0:
                bit = 8 * (at - 1) + shift
                inside = first <= bit <= 8 * len(window) - _MAGIC_BITS
                if inside and _bits(window, bit, bit + _MAGIC_BITS) == magic:
                    found.append((bit, magic))
    return sorted(found)


def _decode(window: bytes, start: int, stop: int) -> bytes | None:
    """Wrap a block in a header and a trailer. A lone block's checksum is also its file's."""
    crc = _bits(window, start + _MAGIC_BITS, start + _MAGIC_BITS + _CRC_BITS)
    length = stop - start + _MAGIC_BITS + _CRC_BITS
    body = (_bits(window, start, stop) << _MAGIC_BITS | _END) << _CRC_BITS | crc
    try:
        return bz2.decompress(b"BZh9" + (body << -length % 8).to_bytes(-(-length // 8)))
    except (OSError, ValueError):
        return None


def _bits(data: bytes, start: int, stop: int) -> int:
    whole = int.from_bytes(data[start // 8 : -(-stop // 8)])
    return whole >> -stop % 8 & (1 << stop - start) - 1
