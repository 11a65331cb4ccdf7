"""What the app can do. Each method in ROUTES answers one request, from any thread.

The server checks a request's JSON against the method's annotations.
"""

import tempfile
import threading
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from weakshot.core.errors import UsageError
from weakshot.core.scoring.review.learner import questions
from weakshot.data_pipes.storage.files import write_table
from weakshot.data_pipes.storage.locations import Location, locate, stat
from weakshot.jobs.output.run_files import VERDICTS
from weakshot.jobs.review import cards
from weakshot.jobs.review.beliefs import as_scores
from weakshot.jobs.review.cards import Card
from weakshot.jobs.review.commands import Command
from weakshot.jobs.review.gallery import NO_CLASS
from weakshot.jobs.review.history import TAB, Verdict
from weakshot.jobs.review.open_run import OpenRun
from weakshot.jobs.review.search import Query
from weakshot.jobs.review.verdicts import UNSEEN, Review

ROUTES = (
    *("status", "summary", "page", "images", "groups", "details", "ask", "history"),
    *("mark", "mark_group", "mark_class", "undo", "train", "export", "stop"),
)
PAGE, HISTORY_PAGE = 120, 50

Id = Annotated[int, Field(ge=0, lt=2**63)]
Number = Annotated[int, Field(ge=0, lt=2**31)]
Tab = Annotated[str, Field(pattern=f"^{TAB}$")]
"""A random name that each browser tab gives itself, so that it undoes only its own actions."""
Kind = Literal["right", "wrong", "relabel", "none"]
_VERBS = {"right": "Kept", "wrong": "Dropped", "relabel": "Relabelled", "none": "Cleared"}


@dataclass(frozen=True)
class NewMark:
    """A verdict from the page, which says what verdict it has `shown` for that image so far."""

    id: Id
    shown: Verdict
    verdict: Kind
    new_label: str | None = None


class Session:
    """A run directory under review, and the command that may be working on it."""

    def __init__(self, out: Location) -> None:
        self.out, self.run = out, OpenRun(out)
        self._command: Command | None = None
        self._switching = threading.Lock()

    def status(self) -> Card:
        """Take in other processes' changes, and return a `revision` that changes with any."""
        command = self._command and self._command.status()  # A finished one has left its results.
        is_busy = command and command["state"] == "running"
        with self._switching:
            file = self.out / "metrics.json"
            if not is_busy and file.is_file() and stat(file) != self.run.stamp:
                self.run = OpenRun(self.out, self.run)
        return {
            "revision": f"{self.run.stamp.version} {self.run.verdicts.refresh().revision}",
            "results": self.run.stamp.version,
            "command": command,
        }

    def summary(self) -> Card:
        run = self.run
        about = {"run": str(self.out), "name": self.out.name, "changes": run.changes}
        return cards.summary(run.beliefs()) | about

    def page(self, query: Query, visit: str, number: Number = 0) -> Card:
        run = self.run
        rows = run.view(query, visit)
        pages = max(1, -(-len(rows) // PAGE))
        number = min(number, pages - 1)
        images = run.describe(rows[number * PAGE :][:PAGE])
        return {"total": len(rows), "pages": pages, "number": number, "images": images}

    def images(self, ids: list[Id]) -> list[Card]:
        run = self.run
        return run.describe([*map(run.gallery.picture, ids)])

    def groups(self, label: str) -> list[Card]:
        run = self.run
        return cards.group_cards(label, run.beliefs(wait=False), run.verdicts.now, run.search)

    def details(self, id: Id) -> Card:
        run = self.run
        return cards.details(run.gallery.picture(id), run.beliefs(wait=False), run.search)

    def ask(self, skipped: list[Id]) -> list[Card]:
        """Return the next few images to ask about, other than those that the user has skipped."""
        run = self.run
        beliefs = run.beliefs()
        allowed = beliefs.open & ~np.isin(run.gallery.ids, skipped)
        return run.describe(questions(run.gallery.features, beliefs.score, allowed))

    def history(self, number: Number = 0) -> list[Card]:
        history = self.run.verdicts.history
        names = islice(history.names(), number * HISTORY_PAGE, (number + 1) * HISTORY_PAGE)
        return [{"entry": name, "title": history.read(name).title} for name in names]

    def mark(self, tab: Tab, marks: Annotated[list[NewMark], Field(min_length=1)]) -> list[Card]:
        """Give images their verdicts as one action, unless the page is out of date about any."""
        run = self._writable()
        gallery, first = run.gallery, marks[0]
        by_row = {gallery.picture(mark.id): mark for mark in marks}
        what = f"{len(marks):,} images" if marks[1:] else gallery.web.cell("source", min(by_row))
        new_label = first.new_label if len({mark.new_label for mark in marks}) == 1 else None
        with run.verdicts.changing() as now:
            verdicts = {r: _verdict(now, r, m.verdict, m.new_label) for r, m in by_row.items()}
            if any(now.verdict(row) != mark.shown for row, mark in by_row.items()):
                raise UsageError(
                    "Nothing was saved, since one of these images has just been given another "
                    "verdict. Mark it again to overrule that."
                )
            run.verdicts.do(tab, _title(first.verdict, what, new_label), verdicts, {})
        return run.describe([*by_row])

    def mark_group(
        self,
        tab: Tab,
        label: str,
        group: int,
        count: int,
        verdict: Kind,
        new_label: str | None = None,
    ) -> int:
        """Give a verdict to those of a group's `count` images that have none. Return how many."""
        run = self._writable()
        with run.verdicts.changing() as now:
            rows = run.search.members(label, now)[run.search.groups(label, now) == group]
            if len(rows) != count:
                raise UsageError("Nothing was saved, since the groups have changed. Look again.")
            rows = rows[now.truth[rows] == UNSEEN]
            verdicts = {r: _verdict(now, r, verdict, new_label) for r in rows.tolist()}
            title = _title(verdict, f"a group of {len(rows):,} in {label}", new_label)
            run.verdicts.do(tab, title, verdicts, {})
        return len(rows)

    def mark_class(self, tab: Tab, label: str, into: Verdict, shown: Verdict = None) -> None:
        """Merge a class `into` another, drop it with "", or restore it with None."""
        verdicts = self._writable().verdicts
        verb = "Restored" if into is None else "Merged" if into else "Dropped"
        title = f"{verb} the class {label}" + f" into {into}" * bool(into)
        with verdicts.changing() as now:
            if now.class_verdict(label) != shown:
                raise UsageError(f"Nothing was saved, since {label} has just been changed.")
            verdicts.do(tab, title, {}, {label: into})

    def undo(self, tab: Tab, entry: str | None = None) -> Card | None:
        action = self._writable().verdicts.undo(tab, entry)
        if action is None:
            return None
        first = [*islice(action.images, PAGE)]
        return {"title": action.title, "ids": first, "classes": [*action.classes]}

    def train(self) -> None:
        """Repeat the run with the verdicts so far."""
        arguments = ["weakshot", "run", f"--config={self.out / 'config.yaml'}", f"--out={self.out}"]
        if (self.out / VERDICTS).is_file():  # A run of version 0.1.0 names an older review.
            arguments.append(f"--reviewed={self.out / VERDICTS}")
        with self._switching:
            self._check_idle()
            self._command = Command("train", arguments, self.run.metrics["stages"])

    def export(self, path: Annotated[str, Field(pattern=r"\S")]) -> None:
        """Write the images that the app now takes for right, or can relabel, to a new `path`."""
        with self._switching:
            self._check_idle()
            scratch = tempfile.TemporaryDirectory(prefix="weakshot-")
            write_table(file := Path(scratch.name, "scores.parquet"), as_scores(self.run.beliefs()))
            places = [str(self.out), str(locate(path.strip())), str(file)]
            arguments = [f"{__package__}.exporting", *places]
            self._command = Command("export", arguments, when_ended=scratch.cleanup)

    def stop(self) -> None:
        if self._command is not None:
            self._command.stop()

    def _check_idle(self) -> None:
        if self._command is not None and self._command.is_running:
            raise UsageError("Wait for the training or the export to end, or stop it.")

    def _writable(self) -> OpenRun:
        if self._command is not None and self._command.is_running and self._command.kind == "train":
            raise UsageError("Nothing was saved, since the run is training. Wait, or stop it.")
        return self.run


def _verdict(now: Review, row: int, kind: Kind, new_label: str | None) -> Verdict:
    if (kind == "relabel") != bool(new_label):
        raise UsageError("A new label goes with the verdict relabel, and with no other.")
    if kind == "right" and now.labels[row] == NO_CLASS:
        raise UsageError("Its class is dropped. Restore the class, or relabel the image.")
    shown = now.gallery.classes[now.labels[row]]  # After a merge, the user vouches for that class.
    return {"right": shown, "wrong": "", "relabel": new_label, "none": None}[kind]


def _title(kind: Kind, what: str, new_label: str | None) -> str:
    return f"{_VERBS[kind]} {what}" + f" as {new_label}" * bool(new_label)
