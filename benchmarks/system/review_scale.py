"""The review app's times and memory on a made-up run, measured through its own server."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from weakshot.benchmarks.fixtures.reviews import write_run
from weakshot.benchmarks.harness.measure import print_machine
from weakshot.benchmarks.harness.tables import print_table

ROUNDS = 5


def main(images: int = 1_000_000, classes: int = 1000, verdicts: int = 5000) -> None:
    """Time each request after about so many `verdicts`, of which most are on whole groups."""
    with tempfile.TemporaryDirectory() as scratch:
        names = write_run(Path(scratch), images, classes)
        with _App(scratch) as app:
            groups = ((name, group) for name in names for group in app.call("groups", label=name))
            while verdicts > 0:
                name, group = next(groups)
                verdict = "wrong" if group["score"] < 0.7 else "right"
                chosen = {"label": name, "group": group["group"], "count": group["count"]}
                verdicts -= app.call("mark_group", tab="0", verdict=verdict, **chosen)
        began = time.perf_counter()
        with _App(scratch) as app:
            app.call("summary")
            first = app.page()
            rows = [("Opening, to the first page and its images", time.perf_counter() - began)]
            rows += _requests(app, names, first)
            peak = app.peak_bytes()
    print_machine()
    print(f"{images:,} images in {classes:,} classes. The server's peak: {peak / 2**30:.2f} GiB.\n")
    print_table(["Step", "Time"], [[title, f"{1000 * s:,.0f} ms"] for title, s in rows])


def _requests(
    app: "_App", names: list[str], cards: list[dict[str, Any]]
) -> list[tuple[str, float]]:
    """The median time of each kind. A page's time includes fetching its images, one by one."""

    def mark(turn: int) -> None:
        card = cards[-1 - turn]
        marks = [{"id": card["id"], "shown": card["stored"], "verdict": "right"}]
        app.call("mark", tab="0", marks=marks)

    steps = {
        "Saving a verdict": mark,
        "Scoring again": lambda turn: app.call("summary"),
        "The next questions": lambda turn: app.call("ask", skipped=[]),
        "A page of all images, sorted afresh": lambda turn: app.page(),
        "A page of one class": lambda turn: app.page(label=names[turn]),
        "A class in groups": lambda turn: app.call("groups", label=names[-1 - turn]),
        "A page by name": lambda turn: app.page(name=f"{turn}77"),
        "A page by likeness": lambda turn: app.page(like=cards[turn]["id"]),
        "The large view": lambda turn: app.call("details", id=cards[turn]["id"]),
    }
    times: dict[str, list[float]] = {title: [] for title in steps}
    for turn in range(ROUNDS):
        for title, step in steps.items():
            began = time.perf_counter()
            step(turn)
            times[title].append(time.perf_counter() - began)
    return [(title, statistics.median(seconds)) for title, seconds in times.items()]


class _App(psutil.Popen):
    """`weakshot review` in a process of its own."""

    def __init__(self, run: str) -> None:
        command = [sys.executable, "-m", "weakshot", "review", run]
        super().__init__(command, stdout=subprocess.PIPE, text=True)
        self._link, self._visits = urlsplit(self.stdout.readline().split()[-1]), 0
        self._connection = HTTPConnection(self._link.netloc)  # Kept open, as a browser's is.

    def __exit__(self, *error: object) -> None:
        self._connection.close()
        self.kill()
        super().__exit__(*error)

    def call(self, route: str, **values: Any) -> Any:
        return json.loads(self._fetch("POST", f"api/{route}", json.dumps(values).encode()))

    def page(self, **query: Any) -> list[dict[str, Any]]:
        self._visits += 1
        cards = self.call("page", query=query, visit=str(self._visits))["images"]
        for card in cards:
            self._fetch("GET", f"image/{card['id']}")
        return cards

    def _fetch(self, method: str, path: str, body: bytes | None = None) -> bytes:
        self._connection.request(method, self._link.path + path, body)
        response = self._connection.getresponse()
        data = response.read()
        assert response.status == 200, data
        return data

    def peak_bytes(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10
