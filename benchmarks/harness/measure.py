"""Describing the machine that a result came from, and measuring a whole command."""

import platform
import re
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from weakshot.data_pipes.threads import available_cores
from weakshot.distributed.runtime.devices import local_gpus
from weakshot.jobs.output.versions import library_versions

RESULTS_VERSION = 1
_PEERS = ("faiss-cpu", "webdataset", "pykeops", "spdl-core", "cleanlab")


Record = dict[str, Any]
"""`date`, `quick`, `machine`, `cases` and `skipped`."""


def new_record(*, quick: bool) -> Record:
    """Return today's record, with no machine or case in it yet."""
    today = datetime.now(UTC).date().isoformat()
    return {"date": today, "quick": quick, "machine": {}, "cases": [], "skipped": []}


def machine() -> dict[str, Any]:
    """Describe this host's CPU, GPU and library versions."""
    model = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        about = Path("/proc/cpuinfo").read_text()
        name, family, number = (
            re.findall(rf"{key}\s*: (.*)", about)[0]
            for key in ("model name", "cpu family", "model")
        )
        model = f"{name} (family {family}, model {number})"
    return {
        "cpu": model,
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "cores": min(available_cores(), torch.get_num_threads()),
        "gpu": torch.cuda.get_device_name() if local_gpus() else None,
        "versions": {"python": platform.python_version()} | library_versions(*_PEERS),
    }


def watch(arguments: list[str], folder: Path) -> tuple[float, int]:
    """Run a weakshot command in `folder`, and return its seconds and its peak memory in bytes.

    The memory is the proportional set size, summed over the command and its children.
    """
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
    """Print the line about this host that goes above a table of results."""
    about = machine()
    versions = ", ".join(" ".join(pair) for pair in about["versions"].items())
    print(f"{about['cores']} cores of {about['cpu']}, {about['gpu'] or 'no GPU'}; {versions}\n")
