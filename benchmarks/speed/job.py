"""The whole job, from a folder to verdicts and a model, with each side as a command of its own.

A side takes minutes, so it is timed once, and with its imports and the loading of its models.
"""

import json
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from weakshot.benchmarks.fixtures import workloads
from weakshot.benchmarks.harness.tables import DEFAULTS
from weakshot.benchmarks.harness.timing import OURS, Bench, Check, Result, compared, summary
from weakshot.data_pipes.storage.files import read_table

PEER = "DataLoader, transformers and cleanlab"
GROWN = f"{OURS}, again with 1% more images"
MAX_TOP1_LOSS = 3
"""A job that is more points of top-1 than this behind its peer is not the same job."""


def measure(bench: Bench) -> Iterator[Result]:
    """Time a run on DINOv2 alone, its repeat on a grown set, a default run, and the peer."""
    if not bench.has("pydantic", "the whole job"):
        return
    sets = {"web": (range(8), bench.size(8, 128, 512)), "test": (range(8), bench.size(2, 16, 16))}
    task = bench.scratch / "task"
    if bench.task:  # A copy, since images are added to it.
        for name in ("web", "test"):
            shutil.copytree(bench.task / name, task / name)
        shutil.copy(bench.task / "truth.csv", task)
    else:
        workloads.made_up_task(task, sets, bench.size((64, 48), (500, 375), (500, 375)))
    backbone = workloads.dinov2(bench.scratch / "net", pretrained=bool(bench.task), toy=bench.quick)
    counts = [len([*(task / role).glob("*/*")]) for role in ("web", "test")]
    sides = {OURS: _ours(task, bench.scratch / "alone", f"--backbone={backbone}")}
    if bench.has("cleanlab", "the whole job's peer"):
        sides[PEER] = _peer(task, backbone, bench.scratch / "peer.npz")
    if backbone == workloads.DINOV2 and not bench.on_gpu:  # A GPU host may lack the text model.
        sides[DEFAULTS] = _ours(task, bench.scratch / "defaults")
    _add_images(task / "web", max(1, counts[0] // 100))
    sides[GROWN] = _ours(task, bench.scratch / "alone", f"--backbone={backbone}", judged=False)
    behind = sides.get(PEER, sides[OURS])["quality"]["top1"] - sides[OURS]["quality"]["top1"]
    check = Check("Points of top-1 behind the peer", behind, MAX_TOP1_LOSS).require()
    source = bench.task.resolve().name if bench.task else "made-up photos"
    size = "{}, {:,} web and {:,} test images, DINOv2-small".format(source, *counts)
    size += " with random weights" * (backbone != workloads.DINOV2)
    ceiling = ("its embedding alone", sides[OURS]["stages"]["embed"])
    peers = [PEER] * (PEER in sides)
    yield compared("The whole job", size, check, sides, peers, ceiling)


def _command(*words: object) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", *map(str, words)]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise RuntimeError(f"{words[0]} failed: {done.stderr[-2000:]}")
    return time.perf_counter() - began


def _ours(task: Path, out: Path, *options: str, judged: bool = True) -> dict[str, Any]:
    sets = [f"--{role}={task / role}" for role in ("web", "test")]
    seconds = _command("weakshot", "run", *sets, f"--out={out}", "--workers=1", *options)
    metrics = json.loads((out / "metrics.json").read_bytes())
    timings = {title: stage for title, stage in metrics["stages"].items() if not stage["reused"]}
    stages: Counter[str] = Counter()
    for title, stage in timings.items():
        stages[re.sub(" (web|test)", "", title)] += stage["seconds"]
    stages["starting and the report"] = seconds - sum(stages.values())  # type: ignore[assignment]
    peak = max(stage["peak_memory_gib"] for stage in timings.values())
    side = summary([seconds], int(peak * 2**30)) | {"stages": dict(stages)}
    if not judged:
        return side
    from weakshot.benchmarks.harness.detection import flags  # It needs scikit-learn.

    scores = read_table(out / "scores.parquet")
    sources, score = scores["source"].to_pylist(), scores["score"].to_numpy()
    return side | {"quality": _quality(task, sources, score, flags(scores), metrics["top1"])}


def _peer(task: Path, backbone: str, file: Path) -> dict[str, Any]:
    seconds = _command(f"{__package__}.peers.whole_job", task, backbone, file)
    found = np.load(file)
    verdicts = (found["source"].tolist(), found["score"], found["flagged"], float(found["top1"]))
    return summary([seconds], None) | {"quality": _quality(task, *verdicts)}


def _quality(
    task: Path, sources: list[str], score: np.ndarray, flagged: np.ndarray, top1: float
) -> dict[str, float]:
    # These need scikit-learn and pydantic, which a GPU host may lack.
    from weakshot.benchmarks.harness.detection import of_flags
    from weakshot.jobs.inputs.truth import for_sources, wrong_labels

    figures = of_flags(score, flagged, for_sources(wrong_labels(task), sources))
    return {"top1": top1} | {key: float(figures[key]) for key in ("auroc", "f1") if key in figures}


def _add_images(web: Path, count: int) -> None:
    """Add negatives of some images, which are new to every stage."""
    files = sorted(web.glob("*/*"))
    for file in files[:: len(files) // count][:count]:
        ImageOps.invert(Image.open(file).convert("RGB")).save(
            file.with_name(f"new-{file.stem}.jpg")
        )
