"""What a search has found so far, kept as a table and a plot that are rewritten as it goes."""

import json
import math
from collections.abc import Sequence

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.files import read_json, write_json, write_text
from weakshot.data_pipes.storage.locations import Location
from weakshot.distributed.workers.tune import BUDGETS, Report
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.tables import write_csv
from weakshot.jobs.tune.plot import plot
from weakshot.jobs.tune.space import Point, Space

SEARCH_VERSION = 1


def describe(point: Point) -> str:
    """Format a point as `name=value` words."""
    return " ".join(f"{name}={value}" for name, value in point.items())


class Results:
    """Each point's latest report. `earlier` has the points of the same search's last attempt."""

    def __init__(
        self, out: Location, space: Space, metric: str, identity: str, count: int, display: Display
    ) -> None:
        """`identity` covers all that makes an earlier search's points worth taking again."""
        self._out, self._space, self._metric, self._display = out, space, metric, display
        self._identity, self._count = identity, count
        self._reports: dict[str, Report] = {}
        file = out / "search.json"
        kept = read_json(file, SEARCH_VERSION) if file.exists() else {}
        self.earlier: list[Point] = kept["points"] if kept.get("identity") == identity else []

    def add(self, report: Report) -> None:
        """Record a trial's report, and rewrite search.json, trials.csv and trials.svg."""
        key = json.dumps(report.point)
        if key in self._reports and self._reports[key].budget >= report.budget:
            return
        self._reports[key] = report
        number, reports = [*self._reports].index(key) + 1, [*self._reports.values()]
        outcome = f"failed: {report.error}" if report.error else f"{report.score:.1f}%"
        rung = f" on {report.budget}/{BUDGETS[-1]} of the budget" * (report.budget < BUDGETS[-1])
        self._display.say(
            f"trial {number}/{self._count}: {describe(report.point)}: {outcome}{rung}"
        )
        points = [
            *self.earlier,
            *(report.point for report in reports if report.point not in self.earlier),
        ]
        about = {"identity": self._identity, "points": points}
        write_json(self._out / "search.json", SEARCH_VERSION, about)
        self._write_table(reports)
        write_text(self._out / "trials.svg", plot(self._space, reports, self._metric))

    def best(self) -> Report:
        """Return the best of the trials that ran their whole budget. A tie goes to the earlier."""
        reports = [*self._reports.values()]
        if not (finished := [report for report in reports if _state(report) == "finished"]):
            first = next((report.error for report in reports if report.error), "")
            raise UsageError(f"No trial finished. The first failure: {first}")
        return max(finished, key=lambda report: report.score)

    def _write_table(self, reports: Sequence[Report]) -> None:
        ranked = sorted(enumerate(reports, 1), key=lambda pair: _rank(pair[1]))
        rows = ([number, *_cells(report)] for number, report in ranked)
        settings = self._space.domains
        header = ["trial", "state", self._metric, *settings, "budget", "seconds", "error"]
        write_csv(self._out / "trials.csv", header, rows)


def _cells(report: Report) -> list[object]:
    score = "" if report.error else round(report.score, 3)
    effort = round(report.budget / BUDGETS[-1], 2), round(report.seconds, 1)
    return [_state(report), score, *report.point.values(), *effort, report.error]


def _state(report: Report) -> str:
    return "failed" if report.error else "finished" if report.budget == BUDGETS[-1] else "stopped"


def _rank(report: Report) -> tuple[float, float]:
    return (math.inf, 0) if report.error else (-report.budget, -report.score)
