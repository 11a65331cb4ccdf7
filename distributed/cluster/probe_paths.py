"""Telling whether two machines see the same thing at a path, without reading much of it."""

import hashlib
import os
from pathlib import Path

_READ_BYTES = 64 << 20


def signature(path: Path) -> str | None:
    """None if it cannot be read. A folder goes by the names in it and in its subfolders."""
    try:
        if path.is_dir():
            below = sorted(path.iterdir())
            below += (path for folder in below[:32] if folder.is_dir() for path in folder.iterdir())
            return hashlib.sha256(b"\0".join(sorted(map(os.fsencode, below)))).hexdigest()
        with path.open("rb") as file:
            return f"{path.stat().st_size}:{hashlib.sha256(file.read(_READ_BYTES)).hexdigest()}"
    except OSError:
        return None
