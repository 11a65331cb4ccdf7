"""Running groups of cases, here or on a cluster's workers, and recording their results."""

import json
import operator
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

from weakshot.benchmarks.harness.measure import RESULTS_VERSION, Record, machine, new_record
from weakshot.benchmarks.harness.tables import lines_of
from weakshot.benchmarks.harness.timing import Bench, Result
from weakshot.core.errors import UsageError
from weakshot.core.progress import Event
from weakshot.data_pipes.storage.files import write_json
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.threads import available_cores
from weakshot.distributed.runtime.devices import WorkerContext, local_gpus
from weakshot.distributed.workers.launch import default_workers, open_workers


def run_groups(
    groups: Sequence[str],
    file: Location | None,
    say: Callable[[str], object],
    *,
    rounds: int,
    quick: bool,
    workers: int | None = None,
    address: str | None = None,
    task: Path | None = None,
) -> None:
    """Measure groups of cases, printing and recording each result as it comes.

    Args:
        groups: Names from `harness.GROUPS`.
        file: Is rewritten after each case, so an interrupted command keeps what it has.
        say: Gets each result as text.
        rounds: The turns that each side takes.
        quick: Use toy sizes.
        workers: The number for `scaling`. Every other group uses one.
        address: A Ray cluster to measure on.
        task: A folder with web/, test/ and truth.csv, for `job` and `embed`.
    """
    if file is not None and file.is_dir():
        raise UsageError(f"--json {file} is a folder. Give a file's name.")
    for name in ("web", *["test", "truth.csv"] * ("job" in groups)):
        if task and not (task / name).exists():
            raise UsageError(f"--task {task} has no {name}.")
    bench = Bench(torch.device("cpu"), Path(), rounds, quick, 0.01 if quick else 1, task=task)
    record = new_record(quick=quick)

    def add(found: Record) -> None:
        record["machine"] = record["machine"] or found["machine"]
        record["cases"] += found["cases"]
        for case in found["cases"]:
            say(lines_of(case))
        for entry in found["skipped"]:
            if entry not in record["skipped"]:
                record["skipped"].append(entry)
                say("Skipped {what}: {why}.\n".format(**entry))
        if file is not None:
            write_json(file, RESULTS_VERSION, record)

    add(new_record(quick=quick))  # A file that cannot be written is refused at once.
    for group in groups:
        _run(group, replace(bench, skipped=[]), workers, address, add)


def _run(
    group: str,
    bench: Bench,
    workers: int | None,
    address: str | None,
    add: Callable[[Record], None],
) -> None:
    count = 1
    if group == "scaling" and bench.has("ray", group) and bench.has("deepspeed", group):
        count = workers or max(2, default_workers(address))
        if address is None and count > (local_gpus() or available_cores()):
            bench.skip(group, f"it needs {count} {'GPUs' if local_gpus() else 'cores'}")
    if bench.skipped:
        add({"machine": {}, "cases": [], "skipped": bench.skipped})
        return

    def listen(event: Event) -> None:
        if event.note:
            add(json.loads(event.note))

    work = partial(_measure, group, bench)
    with closing(open_workers(count, address, 0)) as pool:
        if count > 1:
            pool.together(work, listen)
        else:
            pool.map(operator.call, [work], listen)


def _measure(group: str, bench: Bench, worker: WorkerContext) -> None:
    """On a worker, whose machine may not be the command's."""
    measure, about = import_module(f"{__package__}.{group}").measure, machine()
    torch.manual_seed(0)

    def report(*cases: Result) -> None:
        found = {"machine": about, "cases": cases, "skipped": bench.skipped}
        worker.report(Event(note=json.dumps(found)))

    with tempfile.TemporaryDirectory(prefix="weakshot-") as scratch:
        bench = replace(bench, device=worker.world.device, scratch=Path(scratch))
        for case in measure(bench, worker) if group == "scaling" else measure(bench):
            report({"group": group, **case})
    report()
