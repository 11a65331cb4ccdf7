"""Running groups of cases, here or on a cluster's workers, and recording their results."""

import platform
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from weakshot.benchmarks.speed.tables import lines_of
from weakshot.benchmarks.speed.timing import Bench, Result
from weakshot.core.errors import UsageError
from weakshot.data_pipes.ahead import available_cores
from weakshot.data_pipes.files import write_json
from weakshot.data_pipes.storage.locations import Location
from weakshot.distributed.place import Event, Place, local_gpus
from weakshot.distributed.workers import default_workers, open_workers
from weakshot.jobs.versions import library_versions

RESULTS_VERSION = 1
_PEERS = ("faiss-cpu", "webdataset", "pykeops")
Record = dict[str, Any]
"""`date`, `quick`, `machine`, `cases` and `skipped`."""


def run_groups(
    groups: Sequence[str],
    file: Location | None,
    say: Callable[[str], object],
    *,
    rounds: int,
    quick: bool,
    workers: int | None = None,
    address: str | None = None,
) -> None:
    """`file` is rewritten after each group, so an interrupted command keeps what it has."""
    if file is not None and file.is_dir():
        raise UsageError(f"--json {file} is a folder. Give a file's name.")
    bench = Bench(torch.device("cpu"), Path(), rounds, quick, 0.01 if quick else 1)
    record: Record = {"date": datetime.now(UTC).date().isoformat(), "quick": quick}
    record |= {"machine": {}, "cases": [], "skipped": []}
    for group in (None, *groups):  # The empty record first, to show that the file can be written.
        if group is not None:
            found = _run(group, bench, workers, address, say)
            record["machine"] = record["machine"] or found["machine"]
            record["cases"] += [{"group": group, **case} for case in found["cases"]]
            record["skipped"] += found["skipped"]
            for entry in found["skipped"]:
                say("Skipped {what}: {why}.".format(**entry))
        if file is not None:
            write_json(file, RESULTS_VERSION, record)


def machine() -> dict[str, Any]:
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


def _run(
    group: str, bench: Bench, workers: int | None, address: str | None, say: Callable[[str], object]
) -> Record:
    count, bench = 1, replace(bench, skipped=[])
    if group == "scaling":
        if not all([bench.has(name, group) for name in ("ray", "deepspeed")]):  # noqa: C419
            return _record(bench, [])
        count = workers or max(2, default_workers(address))
        if address is None and count > (local_gpus() or available_cores()):
            bench.skip(group, f"it needs {count} {'GPUs' if local_gpus() else 'cores'}")
            return _record(bench, [])

    def listen(event: Event) -> None:
        if event.note:
            say(event.note)

    work = partial(_measure, group, bench)
    with closing(open_workers(count, address, 0, say)) as pool:
        return pool.together(work, listen) if count > 1 else pool.map(_alone, [work], listen)[0]


def _alone(work: Callable[[Place], Record], place: Place) -> Record:
    return work(place)


def _measure(group: str, bench: Bench, place: Place) -> Record:
    measure = import_module(f"{__package__}.{group}").measure
    cases: list[Result] = []
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(prefix="weakshot-") as scratch:
        bench = replace(bench, device=place.peers.device, scratch=Path(scratch))
        about = _record(bench, cases)
        for case in measure(bench, place) if group == "scaling" else measure(bench):
            place.report(Event(note=lines_of(case)))
            cases.append(case)
    return about


def _record(bench: Bench, cases: list[Result]) -> Record:
    return {"machine": machine(), "cases": cases, "skipped": bench.skipped}
