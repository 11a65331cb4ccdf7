"""What searches cost and what they find: repeated ones, the paper's whole grid, and ASHA."""

import csv
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, median
from typing import Annotated, Any, Literal

import typer

import weakshot
from weakshot.benchmarks.harness.measure import print_machine, watch
from weakshot.benchmarks.harness.tables import print_table
from weakshot.jobs.config import load_config
from weakshot.jobs.tune.results import DEFAULT

_NETWORK = {"backbone": "resnet18.a1_in1k", "image_size": 128}
_BAD_START = {"simnoipro.alpha": 0.01, "simnoipro.beta": 0.01}
"""The corner of the paper's range, where weight decay outweighs the loss."""
_RATES = ("backbone_lr", "lr")


def main(
    part: Literal["winners", "grid", "asha"],
    task: Path,
    out: Annotated[Path, typer.Option(help="A folder. Parts that share one share their features.")],
    searches: int = 5,
) -> None:
    """`winners` and `grid` need clean/ and test/. `asha` validates on clean/."""
    out.mkdir(parents=True, exist_ok=True)
    print_machine()
    task, out = task.resolve(), out.resolve()
    if part == "asha":
        _asha(task, out)
    elif part == "grid":
        _grid(task, out)
    else:
        _winners(task, out, searches)


def _flags(settings: dict[str, Any]) -> list[str]:
    return [f"--set={name}={value}" for name, value in settings.items()]


def _winners(task: Path, out: Path, searches: int) -> None:
    """Each search has its own seed. Its best.yaml is tested beside its start, with that seed."""
    given = {role: task / role for role in ("web", "clean", "test")} | _NETWORK
    given |= {"method": "simnoipro", "store": out / "store"}
    given |= {"report.baselines": False, "report.estimate": False}
    columns: dict[str, list[float]] = {}
    for seed in range(searches):
        for name, start in (("defaults", {}), ("bad start", _BAD_START)):
            settings, folder = given | start | {"seed": seed}, out / f"{name}-{seed}"
            watch(["tune", "--space=simnoipro", *_flags(settings), f"--out={folder}"], out)
            before = weakshot.run(settings=settings, out=folder / "start", quiet=True)
            after = weakshot.run(config=folder / "best.yaml", quiet=True)
            columns.setdefault(f"The {name}", []).append(before.metrics["top1"])
            columns.setdefault(f"Tuned from the {name}", []).append(after.metrics["top1"])
    rows = [
        [name, *(f"{x:.1f}" for x in top1), f"{fmean(top1):.2f}"] for name, top1 in columns.items()
    ]
    print_table(["Test top-1", *(f"Seed {seed}" for seed in range(searches)), "Mean"], rows)


def _grid(task: Path, out: Path) -> None:
    """The search for 5 shots, beside the table's own runs of the pair that it chose."""
    recipe = {"title": "Search", "paper": "simnoipro", "dataset": "places365", "ours": []}
    (out / "grid.yaml").write_text(json.dumps(recipe | {"rows": {"SimNoiPro": {"data.shots": 5}}}))
    network = [f"--{name.replace('_', '-')}={value}" for name, value in _NETWORK.items()]
    watch(["reproduce", "grid.yaml", f"--task={task}", "--out=.", *network], out)
    runs = json.loads((out / "grid" / "results.json").read_text())["runs"].values()
    single = median(run["seconds"] for run in runs if "chosen" in run)
    points = [run["seconds"] for run in runs if "chosen" not in run]
    cells = [len(points), f"{sum(points):.0f} s", f"{single:.2f} s", f"{sum(points) / single:.0f}"]
    print_table(["Pairs", "The search", "One run", "The search, in runs"], [cells])


def _asha(task: Path, out: Path) -> None:
    """One grid of fine-tunings of one epoch, with and without stopping early."""
    given = {"web": task / "web", "val": task / "clean", "method": "plain", "finetune": True}
    given |= _NETWORK | {"image_size": 32, "epochs": 1, "train.batch_size": 16}
    varied = ["--vary=train.backbone_lr=1e-5,1e-4,1e-3,1e-2", "--vary=train.lr=1e-3,1e-2,1e-1,1,10"]
    rows = []
    for flag in ("--no-asha", "--asha"):
        words = ["tune", *_flags(given), *varied, "--trials=20", flag, f"--out={flag[2:]}"]
        began = time.perf_counter()  # `watch` would take a tenth of a core to poll Ray's processes.
        subprocess.run([sys.executable, "-m", "weakshot", *words], cwd=out, check=True)
        seconds = time.perf_counter() - began
        with (out / flag[2:] / "trials.csv").open() as file:
            trials = [*csv.DictReader(file)]
        trials = [trial for trial in trials if trial["trial"] != DEFAULT]
        best = ", ".join(trials[0][f"train.{rate}"] for rate in _RATES)
        train = load_config(out / flag[2:] / "best.yaml").train
        kept = ", ".join(str(getattr(train, rate) or "default") for rate in _RATES)
        finished = sum(trial["state"] == "finished" for trial in trials)
        rows.append([flag, f"{seconds:.0f} s", finished, best, trials[0]["likelihood"], kept])
    print_table(["", "Time", "Finished", "Best rates", "Likelihood", "Kept rates"], rows)
