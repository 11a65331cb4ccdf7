"""`make gpu-check`: two whole jobs, the CUDA tests and the GPU benchmarks, within a deadline.

Each part is a process of its own, and the file is rewritten as each one ends. So a crash or a hang
costs that part alone, and among the tests only that test.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from weakshot.benchmarks.gpu_check import recorded_tests, whole_jobs
from weakshot.benchmarks.harness.measure import RESULTS_VERSION, machine, new_record
from weakshot.benchmarks.speed.suite import run_groups
from weakshot.data_pipes.storage.files import read_json, write_json
from weakshot.distributed.runtime.devices import local_gpus

PARTS = {"default job": 2, "simtrans job": 3, "tests": 3}
PARTS |= {"embed": 2, "job": 2, "pairs": 1, "train": 1, "graph": 1, "loader": 1, "scaling": 1}
"""In order, each with its share of the time."""
_PYTEST_FINISHED = (0, 1, 5)  # All passed, some failed, or none was left.


def main() -> None:
    parser = argparse.ArgumentParser()  # Recent versions of typer need pydantic.
    parser.add_argument("tests", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--wheels", type=Path, help="What this host lacks: `make gpu-wheels`.")
    parser.add_argument("--task", type=Path, help="For the jobs: web, base, test and maybe clean.")
    parser.add_argument("--seconds", type=int, default=560, help="The deadline.")
    parser.add_argument(
        "--rehearse", action="store_true", help="Simulated CUDA and toy benchmarks."
    )
    parser.add_argument("--part", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.part in whole_jobs.JOBS:
        simulated = [str(given.tests / "support" / "simulated_cuda.py")]
        on_gpu = ["-m", "weakshot"] if local_gpus() else simulated
        found = whole_jobs.compare(given.part, given.task, on_gpu, given.out.with_suffix(".d"))
        write_json(given.out, RESULTS_VERSION, found)
    elif given.part:
        task = given.task if given.task and (given.task / "truth.csv").exists() else None
        run_groups([given.part], given.out, print, rounds=3, quick=given.rehearse, task=task)
    else:
        check(given)


def check(given: argparse.Namespace) -> None:
    """Run every part, write the record to `given.out`, and exit with 1 if any failed."""
    if not (given.rehearse or local_gpus()):
        sys.exit("Error: torch finds no GPU. On a CPU, run `weakshot bench all`.")
    if given.wheels and not [*given.wheels.glob("*.whl")]:
        sys.exit(f"Error: {given.wheels} has no wheels. `make gpu-wheels` downloads them.")
    ends, record = time.monotonic() + given.seconds, new_record(quick=given.rehearse)
    record |= {"machine": machine(), "jobs": [], "failed": []}
    with tempfile.TemporaryDirectory(prefix="weakshot-") as name:
        scratch, shares = Path(name), dict(PARTS)
        environment = _environment(given.wheels, scratch)
        for part, share in PARTS.items():
            write_json(given.out, RESULTS_VERSION, record)
            # Most parts need less than their share, so any may take half as much again.
            allowed = (ends - time.monotonic()) * min(1, 1.5 * share / sum(shares.values()))
            run = _run_tests if part == "tests" else _run_part
            _add(record, run(part, given, scratch, environment, time.monotonic() + allowed))
            del shares[part]
    write_json(given.out, RESULTS_VERSION, record)
    for kind in ("skipped", "failed"):
        for entry in record[kind]:
            print(f"{kind.title()} {entry['what']}: {entry['why']}")
    counts = len(record["jobs"]), record.get("tests_passed", 0), len(record["cases"])
    print("{} jobs, {} passed tests and {} benchmarks are in {}.".format(*counts, given.out))
    sys.exit(bool(record["failed"]))


def _environment(wheels: Path | None, scratch: Path) -> dict[str, str]:
    """Wheels are unzipped for the parts alone, which needs neither pip nor the right to install."""
    for wheel in wheels.glob("*.whl") if wheels else ():
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch / "wheels")
    paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(scratch / "wheels")]
    path = os.pathsep.join(str(Path(path).resolve()) for path in paths if path)
    return os.environ | {"HF_HUB_OFFLINE": "1", "TMPDIR": str(scratch), "PYTHONPATH": path}


def _run_part(
    part: str, given: argparse.Namespace, scratch: Path, environment: dict[str, str], ends: float
) -> dict[str, Any]:
    file = scratch / f"{part}.json"
    command = [f"{__package__}.main", str(given.tests.resolve()), str(file), f"--part={part}"]
    command += ["--rehearse"] * given.rehearse
    command += [f"--task={given.task.resolve()}"] if given.task else []
    status = _run(command, scratch, environment, ends)
    found = read_json(file, RESULTS_VERSION) if file.exists() else {}
    return found | ({"failed": [_failure(part, status)]} if status != 0 else {})


def _run_tests(
    part: str, given: argparse.Namespace, scratch: Path, environment: dict[str, str], ends: float
) -> dict[str, Any]:
    file, outcomes = scratch / "tests.jsonl", dict[str, tuple[str, str]]()
    command = ["pytest", str(given.tests.resolve()), "-q", "-m", "cuda", "-p", "no:cacheprovider"]
    command += ["-p", recorded_tests.__name__, "--continue-on-collection-errors"]
    environment = environment | {recorded_tests.FILE_VARIABLE: str(file)}
    while True:  # After a crash, a new process takes the tests that are left.
        status, before = _run(command, scratch, environment, ends), len(outcomes)
        outcomes = recorded_tests.read_record(file)
        if status is None or status in _PYTEST_FINISHED or len(outcomes) == before:
            break
    found: dict[str, Any] = {"passed": [], "skipped": [], "failed": []}
    for name, (outcome, why) in outcomes.items():
        found[outcome].append({"what": name, "why": why})
    if status not in _PYTEST_FINISHED or not outcomes:
        found["failed"].append(_failure(part, status))
    return {"tests_passed": len(found.pop("passed"))} | found


def _run(module: list[str], folder: Path, environment: dict[str, str], ends: float) -> int | None:
    """Its exit status, or None if it ran out of time."""
    command = [sys.executable, "-m", *module]
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True) as process:
        try:
            return process.wait(ends - time.monotonic())
        except subprocess.TimeoutExpired:
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _failure(part: str, status: int | None) -> dict[str, str]:
    why = "it was stopped at its deadline" if status is None else f"it ended with status {status}"
    return {"what": part, "why": why}


def _add(record: dict[str, Any], found: dict[str, Any]) -> None:
    for key, value in found.items():
        record[key] = record[key] + value if isinstance(value, list) else record.get(key) or value


if __name__ == "__main__":
    main()
