"""`make gpu-check`: the CUDA tests, then the GPU benchmarks, within a deadline and into one file.

Each part is a process of its own, so a crash or a hang costs that part alone.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from weakshot.benchmarks.speed.suite import RESULTS_VERSION, new_record, run_groups
from weakshot.data_pipes.files import read_json, write_json
from weakshot.distributed.place import local_gpus

PARTS = ("tests", "pairs", "train", "graph", "loader", "scaling")


def main() -> None:
    parser = argparse.ArgumentParser()  # Recent versions of typer need pydantic.
    parser.add_argument("tests", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=int, default=450, help="The deadline.")
    parser.add_argument("--rehearse", action="store_true", help="Toy sizes, and no GPU needed.")
    parser.add_argument("--group", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.group:
        run_groups([given.group], given.out, print, rounds=3, quick=given.rehearse)
    else:
        check(given.tests, given.out, given.seconds, rehearse=given.rehearse)


def check(tests: Path, out: Path, seconds: int, *, rehearse: bool) -> None:
    if not (rehearse or local_gpus()):
        sys.exit("Error: torch finds no GPU. On a CPU, run `weakshot bench all`.")
    ends, record = time.monotonic() + seconds, new_record(quick=rehearse)
    record["failed"] = []
    with tempfile.TemporaryDirectory(prefix="weakshot-") as scratch:
        for number, part in enumerate(PARTS):
            write_json(out, RESULTS_VERSION, record)
            file, left = Path(scratch, part), ends - time.monotonic()
            command = [f"{__package__}.gpu_check", str(tests), str(file), f"--group={part}"]
            command += ["--rehearse"] * rehearse
            if part == "tests":
                command = ["pytest", str(tests.resolve()), "-q", "-m", "cuda", f"--junitxml={file}"]
                command += ["-p", "no:cacheprovider", "--continue-on-collection-errors"]
            # Most parts need less than an even share, so any may take half as much again.
            allowed = min(left, 1.5 * left / (len(PARTS) - number))
            if why := _run(command, scratch, allowed):
                record["failed"].append({"what": part, "why": why})
            if file.exists():
                _add(
                    record,
                    _test_results(file) if part == "tests" else read_json(file, RESULTS_VERSION),
                )
    write_json(out, RESULTS_VERSION, record)
    for kind in ("skipped", "failed"):
        for entry in record[kind]:
            print(f"{kind.title()} {entry['what']}: {entry['why']}")
    print(f"{len(record['cases'])} benchmarks and the tests' results are in {out}.")
    sys.exit(bool(record["failed"]))


def _run(module: list[str], folder: str, seconds: float) -> str:
    """What went wrong, if anything."""
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    offline = {"HF_HUB_OFFLINE": "1", "TMPDIR": folder}
    env = (
        os.environ
        | offline
        | {"PYTHONPATH": os.pathsep.join(str(Path(p).resolve()) for p in paths if p)}
    )
    command = [sys.executable, "-m", *module]
    with subprocess.Popen(command, cwd=folder, env=env, start_new_session=True) as process:
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then writes the results that it has.
            with suppress(subprocess.TimeoutExpired):
                process.wait(4)
            return f"it was stopped after {seconds:.0f} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return f"it ended with status {status}" if status else ""


def _test_results(file: Path) -> dict[str, Any]:
    found: dict[str, Any] = {"tests_passed": 0, "skipped": [], "failed": []}
    for case in ElementTree.parse(file).iter("testcase"):
        name = "::".join(filter(None, (case.get("classname"), case.get("name"))))
        outcome = next((own for own in case if own.tag in ("skipped", "failure", "error")), None)
        if outcome is None:
            found["tests_passed"] += 1
        else:
            why = outcome.get("message", "")
            why = outcome.text or why if why.startswith("collection") else why
            found["skipped" if outcome.tag == "skipped" else "failed"].append(
                {"what": name, "why": why}
            )
    return found


def _add(record: dict[str, Any], found: dict[str, Any]) -> None:
    for key, value in found.items():
        record[key] = record[key] + value if isinstance(value, list) else record.get(key) or value


if __name__ == "__main__":
    main()
