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


@dataclass(frozen=True)
class Store:
    root: Location

    def folder(self, kind: str, fingerprint: str) -> Location:
        return self.root / kind / fingerprint

    def find(self, kind: str, fingerprint: str) -> Artifact | None:
        folder = self.folder(kind, fingerprint)
        if not (folder / MARKER).exists():
            return None
        return Artifact(folder, fingerprint, read_json(folder / MARKER, STORE_VERSION))

    def lock(self, fingerprint: str, busy: Busy) -> AbstractContextManager[None]:
        """Hold this to build an artifact."""
        return locked(self.root / "locks" / fingerprint, busy, self.root)

    def publish(self, kind: str, fingerprint: str, facts: dict[str, Any]) -> Artifact:
        folder = self.folder(kind, fingerprint)
        write_json(folder / MARKER, STORE_VERSION, facts)
        return Artifact(folder, fingerprint, read_json(folder / MARKER, STORE_VERSION))
