"""Timing, and printing results as Markdown with the machine that they came from."""

import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from weakshot.data_pipes.threads import available_cores
from weakshot.jobs.output.versions import library_versions

_MIN_SECONDS = 0.5


def alternate(cases: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds a call. Cases take turns, so a busy moment slows all of them alike."""
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            began = time.perf_counter()
            while (start := time.perf_counter()) - began < _MIN_SECONDS:
                case()
                seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in seconds.items()}


def watch(arguments: list[str], folder: Path) -> tuple[float, int]:
    """Seconds, and the peak summed proportional memory of a weakshot command and its children."""
    import psutil  # A minimal GPU host lacks it.

    command = [sys.executable, "-m", "weakshot", *arguments]
    began, peak = time.perf_counter(), 0
    with psutil.Popen(command, cwd=folder, stdout=sys.stderr) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in family))
            time.sleep(0.5)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - began, peak


def print_machine() -> None:
    cpu = torch.backends.cpu.get_cpu_capability()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    versions = ", ".join(f"{name} {version}" for name, version in library_versions().items())
    print(f"{available_cores()} {platform.machine()} cores ({cpu}), {gpu}; {versions}\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
