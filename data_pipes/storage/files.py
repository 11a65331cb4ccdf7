"""Writing files so that a crash leaves the old one or the new one, and reading them by version."""

import errno
import hashlib
import json
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.cache import open_whole
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.remote import Remote

SCRATCH = ".*.tmp"
"""The glob pattern of `replacing`'s scratch files, which a killed process leaves behind."""


@contextmanager
def replacing(path: Location) -> Iterator[Path]:
    """Yield a local scratch path, which becomes `path` when the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(path, Remote):
        with tempfile.TemporaryDirectory(prefix="weakshot-") as folder:
            yield Path(folder, "upload")
            path.upload(Path(folder, "upload"))
        return
    scratch = path.with_name(SCRATCH.replace("*", secrets.token_hex(8)))
    try:
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # A failed write names no file.
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Location, text: str) -> None:
    """Write UTF-8 text atomically."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Location, version: int, content: Mapping[str, Any]) -> None:
    """Write `content` atomically as JSON, with `version` under the key `format_version`."""
    write_text(path, json.dumps({"format_version": version, **content}, indent=2) + "\n")


def read_json(path: Location, version: int) -> dict[str, Any]:
    """Read what `write_json` wrote, at `version` or an earlier one."""
    try:
        content = json.loads(path.read_bytes())
        found = int(content.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is damaged, or weakshot did not write it.") from error
    check_version(path, found, version)
    return content


def write_table(path: Location, table: pa.Table) -> None:
    """Write a Parquet file atomically."""
    with replacing(path) as scratch:
        pq.write_table(table, scratch)


def read_table(path: Location, columns: Sequence[str] | None = None) -> pa.Table:
    """Read a Parquet file, through the node's cache if it is remote."""
    with open_whole(path) as file:
        return pq.ParquetFile(file).read(columns)


def check_version(path: Location, found: int, version: int) -> None:
    """Raise `UsageError` if the format `found` in a file is newer than our `version`."""
    if found > version:
        raise UsageError(
            f"{path} has format version {found}, and this weakshot reads up to {version}. "
            "Upgrade weakshot."
        )


def fingerprint(*parts: Any) -> str:
    """Hash JSON values and dataclasses to 20 hex digits, which are the same in every process."""
    text = json.dumps(parts, sort_keys=True, default=vars)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def file_digest(path: Path) -> str:
    """Hash a file's content to 20 hex digits."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:20]
