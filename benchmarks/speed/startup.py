"""How long the command takes to print its help, and to find that a run has finished."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from weakshot.benchmarks.fixtures import photos
from weakshot.benchmarks.harness.timing import OURS, Bench, Case, Check, Result

PYTHON = "starting Python"


def measure(bench: Bench) -> Iterator[Result]:
    """Time `weakshot --help` and the repeat of a finished run, against starting Python."""
    yield bench.time(_case(bench, "`weakshot --help`", "", ["--help"], "Commands"))
    if bench.has("pydantic", "a finished run repeated"):
        count = bench.size(20, 5000, 5000)
        photos.write_photos(bench.scratch / "web", [(40, 30, "jpg")] * min(count, 500), count)
        run = ["run", "--web=web", "--out=run", "--method=plain", "--epochs=1", "--workers=1"]
        run += ["--backbone=test_resnet", "--image-size=32", "--set=network.pretrained=false"]
        _python(bench, "-m", "weakshot", *run)
        size = f"{count:,} image files"
        yield bench.time(_case(bench, "A finished run repeated", size, run, "nothing has changed"))


def _case(bench: Bench, name: str, size: str, arguments: list[str], wanted: str) -> Case:
    command = partial(_python, bench, "-m", "weakshot", *arguments)
    return Case(
        name,
        size,
        Check(f"Outputs that lack “{wanted}”", float(wanted not in command()), 0),
        {OURS: command},
        PYTHON,
        others={PYTHON: partial(_python, bench, "-c", "")},
        elsewhere={OURS: partial(_peak, bench, arguments)},
    )


def _python(bench: Bench, *arguments: str) -> str:
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, cwd=bench.scratch, stderr=subprocess.STDOUT, text=True)


def _peak(bench: Bench, arguments: list[str]) -> int:
    """From /proc, since a child's resource usage starts at its parent's size."""
    command, quiet, peak = [sys.executable, "-m", "weakshot", *arguments], subprocess.DEVNULL, 0
    with subprocess.Popen(command, cwd=bench.scratch, stdout=quiet, stderr=quiet) as process:
        while process.poll() is None:
            time.sleep(0.005)
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) << 10
    return peak
