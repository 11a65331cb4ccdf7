import bz2
import gzip

import numpy as np
import pytest

from weakshot.core.errors import UsageError
from weakshot.data_pipes.yfcc import pieces

RNG = np.random.default_rng(0)
LINES = [RNG.bytes(size).hex().encode() for size in [*RNG.integers(0, 400, 900), 130_000, 5, 0, 9]]
TEXT = b"\n".join(LINES)


def all_lines(path):
    return [line for piece in pieces.cut(path) for line in pieces.read_lines(piece)]


@pytest.mark.parametrize("step", [7_001, 60_000, 1 << 20])
@pytest.mark.parametrize("end", [b"", b"\n"])
@pytest.mark.parametrize("kind", ["txt", "gz", "bz2", "streams.bz2"])
def test_the_pieces_hold_every_line_once(tmp_path, monkeypatch, kind, end, step):
    monkeypatch.setattr(pieces, "PIECE_BYTES", step)
    monkeypatch.setattr(pieces, "_READ_BYTES", 9_973)
    text = TEXT + end
    data = {
        "txt": lambda: text,
        "gz": lambda: gzip.compress(text, 1),
        "bz2": lambda: bz2.compress(text, 1),
        "streams.bz2": lambda: bz2.compress(text[:250_000], 1) + bz2.compress(text[250_000:], 1),
    }[kind]()
    (tmp_path / f"m.{kind}").write_bytes(data)
    assert all_lines(tmp_path / f"m.{kind}") == LINES


@pytest.mark.parametrize("name", ["cut.bz2", "flipped.bz2", "cut.gz", "plain.bz2"])
def test_a_damaged_file_is_named(tmp_path, name):
    data = bytearray(gzip.compress(TEXT, 1) if "gz" in name else bz2.compress(TEXT, 1))
    data[70_000] ^= "flipped" in name
    (tmp_path / name).write_bytes(
        TEXT if "plain" in name else data[:-5000] if "cut" in name else data
    )
    with pytest.raises(UsageError, match=f"{name} is cut short or damaged"):
        all_lines(tmp_path / name)
