"""The first parts of `make gpu-check`: a whole job on the GPU, against the same job on the CPU.

Each goes through the command line, from image files to predictions, as a user's would.
"""

import csv
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from weakshot.benchmarks.fixtures.workloads import DINOV2, DINOV2_SIZES, made_up_task
from weakshot.benchmarks.harness.timing import Check
from weakshot.core.errors import UsageError
from weakshot.core.models.backbones import find_backbone
from weakshot.data_pipes.storage.files import read_table


class WholeJob(NamedTuple):
    options: list[str]
    backbone: str
    """It is always given, so that the job needs no text model, which the host may lack."""
    config: dict[str, Any]
    """The same architecture, for a host that has no network and so gets random weights."""


_BATCHES_OF_A_GPU = ["--set=train.batch_size=256", "--set=simnet.batch_size=256"]
_HEAD_RATE = "--set=train.lr=0.05"
"""Its 21 steps must converge: two half-trained classifiers disagree on any hardware."""
JOBS = {
    "default job": WholeJob(["--image-size=56"], DINOV2, {"model_type": "dinov2"} | DINOV2_SIZES),
    "simtrans job": WholeJob(
        ["--method=simtrans", "--finetune", "--image-size=32", *_BATCHES_OF_A_GPU, _HEAD_RATE],
        "resnet50.a1_in1k",
        {"architecture": "resnet50"},
    ),
}
"""The images are small, since the CPU's side must fine-tune a ResNet-50 in about a minute."""
_SETS = {
    "web": (range(8), 64),
    "clean": (range(8), 3),
    "test": (range(8), 25),
    "base": (range(8, 24), 16),
}


class _Outcome(NamedTuple):
    top1: float
    scores: np.ndarray
    labels: np.ndarray
    seconds: float
    used_gpu: bool


def compare(name: str, task: Path | None, on_gpu: Sequence[str], folder: Path) -> dict[str, Any]:
    """Run a job on the GPU and the CPU at once, and return its `jobs` and `failed` entries.

    Args:
        name: A key of JOBS.
        task: A folder with web, base, test and maybe clean. Without it, one is made up.
        on_gpu: Python's arguments that start weakshot on the GPU's side.
        folder: Gets both runs.
    """
    job, task = JOBS[name], task or made_up_task(folder / "task", _SETS, (96, 72))
    options = [*job.options, "--workers=1"]
    options += [f"--{role}={task / role}" for role in _SETS if (task / role).exists()]
    random = _random_weights(job, folder / "backbone")
    options += random or [f"--backbone={job.backbone}"]
    sides = {"gpu": (on_gpu, {}), "cpu": (["-m", "weakshot"], {"CUDA_VISIBLE_DEVICES": ""})}
    with ThreadPoolExecutor() as pool:
        gpu, cpu = pool.map(
            lambda side_name: _run(*sides[side_name], options, task, folder / side_name), sides
        )
    checks = [
        Check("Sides on the wrong device", (not gpu.used_gpu) + cpu.used_gpu, 0),
        Check("The gap in top-1", abs(gpu.top1 - cpu.top1), 1),
        Check("The share of predictions that differ", np.mean(gpu.labels != cpu.labels), 0.03),
        Check("The mean gap in scores", float(np.abs(gpu.scores - cpu.scores).mean()), 0.03),
    ]
    found = {"name": name, "weights": "random" if random else "pretrained"}
    for side, outcome in (("gpu", gpu), ("cpu", cpu)):
        found |= {f"{side}_top1": outcome.top1, f"{side}_seconds": outcome.seconds}  # type: ignore[dict-item]
    return {
        "jobs": [found | {"checks": [check._asdict() for check in checks]}],
        "failed": [
            {"what": name, "why": f"{what} is {error:.3g}, and may be at most {limit:g}"}
            for what, error, limit in checks
            if not error <= limit
        ],
    }


def _run(
    weakshot: Sequence[str], env: dict[str, str], options: list[str], task: Path, out: Path
) -> _Outcome:
    began, file = time.monotonic(), out.with_suffix(".csv")
    for words in (
        ["run", *options, f"--out={out}"],
        ["predict", out, task / "test", "--out", file],
    ):
        subprocess.run([sys.executable, *weakshot, *words], env=os.environ | env, check=True)
    metrics = json.loads((out / "metrics.json").read_bytes())
    rows = sorted(csv.reader(file.read_text(encoding="utf-8").splitlines()[1:]))
    return _Outcome(
        metrics["top1"],
        read_table(out / "scores.parquet").sort_by("id")["score"].to_numpy(),
        np.array([label for _, label, *_ in rows]),
        time.monotonic() - began,
        "peak_gpu_memory_gib" in metrics["stages"]["train classifier"],
    )


def _random_weights(job: WholeJob, folder: Path) -> list[str]:
    """The options that ask for them, unless the pretrained ones are in this host's cache."""
    try:
        find_backbone(job.backbone, image_size=None, pretrained=True)
    except UsageError:
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(job.config))
        (folder / "preprocessor_config.json").write_text("{}")
        return [f"--backbone={folder}", "--set=network.pretrained=false"]
    return []
