"""What each action in the app changed, so that it can be undone, even after a restart.

RUN/review/history has a JSON file for each action. A file is written before its verdicts, and is
deleted after they are undone. So a kill can leave an entry that changed nothing, but never a change
without an entry.
"""

import re
import secrets
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from weakshot.data_pipes.storage.files import read_json, write_json
from weakshot.data_pipes.storage.locations import Location, children

HISTORY_VERSION = 1
TAB = "[0-9a-f]{1,32}"
_NAME = re.compile(rf"(\d{{8}})-({TAB})-[0-9a-f]+\.json")

Verdict = str | None
"""The class that an image or a class belongs to, "" if it is unwanted, or None for no verdict."""


class Action(NamedTuple):
    """One thing that the user did. Each change is a pair of the verdicts before and after."""

    title: str
    images: dict[str, tuple[Verdict, Verdict]]
    """By id."""
    classes: dict[str, tuple[Verdict, Verdict]]


class History:
    """The actions that have not been undone. Hold the run's lock to change them."""

    def __init__(self, out: Location) -> None:
        self._folder = out / "review" / "history"

    def names(self, tab: str | None = None) -> Iterator[str]:
        """Yield the entries of one browser tab, or of all, from the latest to the earliest."""
        for name in sorted(children(self._folder) if self._folder.is_dir() else (), reverse=True):
            if (parts := _NAME.fullmatch(name)) and tab in (None, parts[2]):
                yield name

    def add(self, tab: str, action: Action) -> str:
        """Record an action, and return its entry's name."""
        number = int(next(self.names(), "0")[:8]) + 1
        name = f"{number:08}-{tab}-{secrets.token_hex(4)}.json"  # A number may be used again.
        write_json(self._folder / name, HISTORY_VERSION, action._asdict())
        return name

    def read(self, name: str) -> Action:
        return Action(**read_json(self._folder / name, HISTORY_VERSION))

    def standing(self, name: str) -> Action:
        """Read an action, without the images and classes that later ones have touched."""
        action = self.read(name)
        for later in map(self.read, takewhile(name.__ne__, self.names())):
            for key in later.images.keys() & action.images.keys():
                del action.images[key]
            for label in later.classes.keys() & action.classes.keys():
                del action.classes[label]
        return action

    def remove(self, name: str) -> None:
        (self._folder / name).unlink()
