"""The two main jobs through `submit` on separate hosts, each losing a node, against one process.

With `--simulator`, each also runs on simulated CUDA tensors. Runs that DIR already holds are kept.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import product, tee
from pathlib import Path
from typing import Annotated

import numpy as np
import psutil
import typer

from weakshot.benchmarks.fixtures.hosts.cloud import BUCKET, Cloud, cloud, upload, wait_until
from weakshot.benchmarks.fixtures.hosts.network import isolate
from weakshot.benchmarks.harness.measure import print_machine
from weakshot.benchmarks.harness.tables import print_table
from weakshot.data_pipes.storage.files import read_table
from weakshot.data_pipes.storage.locations import Location

JOBS = {
    "default": [],
    # The default backbone at 224 px would take two cores hours.
    "simtrans": [
        "--method=simtrans",
        "--finetune",
        "--backbone=resnet18.a1_in1k",
        "--image-size=64",
    ],
}
LOST_AFTER = {"default": "embedded", "simtrans": "scores"}
"""The node goes when this folder of the store gets a file: in embedding, or as training starts."""
ABSENT_SECONDS = 60
"""Long enough for a group of one to start and train, before the node's replacement may boot."""
MAX_TOP1_GAP = 1.0
_RESULTS = ("scores.parquet", "metrics.json")


def _options(job: str, task: Location, out: Location) -> list[str]:
    roles = [role for role in ("web", "base", "clean", "test") if (task / role).exists()]
    return ["run", *JOBS[job], f"--out={out}", *(f"--{role}={task / role}" for role in roles)]


def _on_hosts(hosts: Cloud, job: str, out: Path) -> None:
    """The node is replaced only once the job has noticed its loss and gone on for a while."""
    there, log = BUCKET / job, out.with_suffix(".log")
    run = hosts.submit(log, "--", *_options(job, BUCKET / "data", there), "--workers=2")
    folder = there / "store" / LOST_AFTER[job]
    wait_until(lambda: run.poll() is not None or folder.glob("*"), "the job", 3600)
    hosts.in_stock.clear()
    hosts.lose(next(node for node in hosts.nodes if not node.processes("weakshot submitted")))
    wait_until(lambda: run.poll() is not None or "was lost" in log.read_text(), "the loss", 3600)
    with suppress(psutil.TimeoutExpired):
        run.wait(ABSENT_SECONDS)
    hosts.in_stock.set()
    assert run.wait() == 0, f"See {log}"
    assert "was lost" in log.read_text(), f"The job ended before its node was lost. See {log}"
    out.mkdir()
    for name in _RESULTS:
        (out / name).write_bytes((there / name).read_bytes())


def _rows(task: Path, out: Path, simulator: Path | None) -> Iterator[list[str]]:
    commands = {"one-process": ["-m", "weakshot"], "simulated-cuda": [str(simulator)]}
    sides = ["one-process", *["simulated-cuda"] * bool(simulator), "hosts"]
    with cloud({"CPU": 1}) as hosts:
        upload(task, BUCKET / "data")
        for job, side in product(JOBS, sides):
            if not ((run_folder := out / f"{job}-{side}") / "metrics.json").exists():
                if side == "hosts":
                    _on_hosts(hosts, job, run_folder)
                else:
                    command = [sys.executable, *commands[side], *_options(job, task, run_folder)]
                    subprocess.run(command, check=True, stdout=sys.stderr)
            top1, scores = _result(run_folder)
            wanted_top1, wanted_scores = _result(out / f"{job}-one-process")
            outcome = "pass" if abs(top1 - wanted_top1) <= MAX_TOP1_GAP else "FAIL"
            yield [
                job,
                side,
                f"{top1:.1f}",
                f"{np.abs(scores - wanted_scores).mean():.1g}",
                outcome,
            ]


def _result(run: Path) -> tuple[float, np.ndarray]:
    scores = read_table(run / "scores.parquet").sort_by("id")["score"].to_numpy()
    return json.loads((run / "metrics.json").read_bytes())["top1"], scores


def main(
    task: Path,
    out: Annotated[Path, typer.Option(help="For the runs and their logs.")],
    simulator: Annotated[Path | None, typer.Option(help="tests/support/simulated_cuda.py")] = None,
) -> None:
    """Print each job's top-1 on each side, and exit with 1 if any differs from one process."""
    isolate()
    out.mkdir(parents=True, exist_ok=True)
    print_machine()
    shown, judged = tee(_rows(task.resolve(), out.resolve(), simulator))
    print_table(["Job", "Where", "Top-1", "Mean gap in scores", ""], shown)
    raise typer.Exit(any(row[-1] != "pass" for row in judged))
