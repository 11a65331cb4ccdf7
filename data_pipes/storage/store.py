"""The store: finished stages by fingerprint, shared between runs."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from weakshot.data_pipes.storage.files import read_json, write_json
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.locks import Busy, locked

STORE_VERSION = 1
MARKER = "done.json"


@dataclass(frozen=True)
class Artifact:
    """A stage's output. It exists once its marker does, and never changes afterwards."""

    path: Location
    fingerprint: str
    facts: dict[str, Any]
    """The JSON values that the stage published with its files."""


@dataclass(frozen=True)
class Store:
    """A folder with each stage's output under `kind/fingerprint`.

    To build one, take its `lock`, write into its `folder`, and then `publish` it.
    """

    root: Location

    def folder(self, kind: str, fingerprint: str) -> Location:
        return self.root / kind / fingerprint

    def find(self, kind: str, fingerprint: str) -> Artifact | None:
        """Return the artifact if it has been published, and otherwise None."""
        folder = self.folder(kind, fingerprint)
        if not (folder / MARKER).exists():
            return None
        return Artifact(folder, fingerprint, read_json(folder / MARKER, STORE_VERSION))

    def lock(self, fingerprint: str, busy: Busy) -> AbstractContextManager[None]:
        """Return the lock to hold while building an artifact, so that only one run builds it."""
        return locked(self.root / "locks" / fingerprint, busy, self.root)

    def publish(self, kind: str, fingerprint: str, facts: dict[str, Any]) -> Artifact:
        """Mark an artifact as finished. Call this after all its files are written."""
        folder = self.folder(kind, fingerprint)
        write_json(folder / MARKER, STORE_VERSION, facts)
        return Artifact(folder, fingerprint, read_json(folder / MARKER, STORE_VERSION))
