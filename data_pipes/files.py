"""Writing files so that a crash leaves the old one or the new one, and reading them by version."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from weakshot.core.errors import UsageError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which becomes `path` when the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, version: int, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": version, **content}, indent=2) + "\n")


def read_json(path: Path, version: int) -> dict[str, Any]:
    """Read what `write_json` wrote, at `version` or an earlier one."""
    try:
        content = json.loads(path.read_bytes())
        found = int(content.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is damaged, or weakshot did not write it.") from error
    check_version(path, found, version)
    return content


def check_version(path: Path, found: int, version: int) -> None:
    if found > version:
        raise UsageError(
            f"{path} has format version {found}, and this weakshot reads up to {version}. "
            "Upgrade weakshot."
        )


def fingerprint(*parts: Any) -> str:
    """A digest of JSON values and dataclasses."""
    text = json.dumps(parts, sort_keys=True, default=vars)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:20]
