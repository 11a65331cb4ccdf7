"""A pytest plugin for `make gpu-check`, which writes down each test as it starts and as it ends.

Started again after a crash, pytest leaves out the tests that the file already names.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

FILE_VARIABLE = "WEAKSHOT_TEST_RECORD"
_UNFINISHED = "its process ended or was stopped during it"
_LACKING = re.compile(r"ModuleNotFoundError: No module named '(?!weakshot)(\w+)")
_session: Any = None


def read_record(file: Path) -> dict[str, tuple[str, str]]:
    """By test, "passed", "skipped" or "failed", and why. Later lines overrule earlier ones."""
    lines = map(json.loads, file.read_text().splitlines() if file.exists() else ())
    return {name: (outcome, why) for name, outcome, why in lines}


def pytest_collection_modifyitems(session: Any, items: list[Any]) -> None:
    global _session
    _session, done = session, read_record(Path(os.environ[FILE_VARIABLE]))
    items[:] = [item for item in items if item.nodeid not in done]


def pytest_collectreport(report: Any) -> None:
    if lacking := _LACKING.search(report.longreprtext):
        _write(report.nodeid, "skipped", f"{lacking[1]} is not installed")
    elif not report.passed:
        _write(report.nodeid, report.outcome, report.longreprtext)


def pytest_runtest_logstart(nodeid: str) -> None:
    _write(nodeid, "failed", _UNFINISHED)


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        _write(report.nodeid, report.outcome, report.longreprtext[-2000:])
    if report.failed and "CUDA error" in report.longreprtext:
        _session.shouldstop = "After a CUDA error, every later call in this process would fail."


def _write(*entry: str) -> None:
    with Path(os.environ[FILE_VARIABLE]).open("a") as file:
        print(json.dumps(entry), file=file)
