"""A large recipe on stand-ins of its real size: each stage's time and memory, and the estimate."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from weakshot.benchmarks.fixtures import stand_ins
from weakshot.benchmarks.harness.measure import print_machine, watch
from weakshot.benchmarks.harness.tables import print_table
from weakshot.jobs.config import read_yaml
from weakshot.jobs.methods.sweep import STACK
from weakshot.jobs.reproduce.recipe import FOLDER

_OPTIONS = {
    "simtrans": [
        *("--backbone=test_resnet", f"--image-size={stand_ins.SIDE}", "--epochs=1"),
        *("--set=network.pretrained=false", "--set=simnet.warmup_epochs=1"),
        *("--set=simnet.epochs=1", "--set=simnet.hidden=64", "--set=simnet.adversarial_pairs=256"),
    ],
    "simnoipro": ["--epochs=1", "--set=relevance.steps=10", f"--search={STACK}"],
}
"""The schedules are cut short and the search to one stack, since the cost is linear in both."""
_STAGE = re.compile(r"\] (?P<title>[^:]+): (?P<seconds>[\d.]+) s,.* (?P<gib>[\d.]+) GiB")


def main(
    paper: Literal["simtrans", "simnoipro"],
    splits: Annotated[Path, typer.Option(help="Iscen et al.'s splits, and synsets.txt.")],
    out: Annotated[Path, typer.Option(help="Gets the stand-ins, which are kept, and the table.")],
    share: Annotated[float, typer.Option(help="Of the real number of images.")] = 1,
    only: Annotated[list[str] | None, typer.Option(help="As for reproduce.")] = None,
) -> None:
    """Run one trial of the paper's recipe `imagenet`, after its --dry-run."""
    if not (data := out / "data").exists():
        write = (
            stand_ins.imagenet_with_webvision
            if paper == "simtrans"
            else stand_ins.low_shot_imagenet
        )
        write(data, splits, share)
    recipe = read_yaml(FOLDER / paper / "imagenet.yaml", "The recipe")
    if paper == "simnoipro":  # Its five columns cost alike.
        recipe |= {"columns": {"k = 5": {"data.shots": 5}}, "claims": [], "published": {}}
    (out / "imagenet.yaml").write_text(json.dumps(recipe))
    command = ["reproduce", "imagenet.yaml", f"--data={data.resolve()}", "--out=tables"]
    command += ["--trials=1", *_OPTIONS[paper], *(f"--only={row}" for row in only or ())]
    print_machine()
    subprocess.run([sys.executable, "-m", "weakshot", *command, "--dry-run"], cwd=out, check=True)
    log = out / "tables" / "imagenet" / "log.txt"
    log.unlink(missing_ok=True)  # A second rehearsal times only the stages that it makes.
    seconds, peak = watch(command, out)
    stages = defaultdict(list)
    for found in _STAGE.finditer(log.read_text()):
        stages[found["title"]].append((float(found["seconds"]), float(found["gib"])))
    rows = [
        [title, len(times), f"{sum(s for s, _ in times):.0f} s", f"{max(g for _, g in times):.1f}"]
        for title, times in stages.items()
    ]
    rows.append(["All", "", f"{seconds:.0f} s", f"{peak / 2**30:.1f}"])
    print_table(["Stage", "Times", "In all", "Peak GiB"], rows)
    store = sum(f.stat().st_size for f in (out / "tables" / "store").rglob("*") if f.is_file())
    print(f"The store holds {store / 1e9:.1f} GB.")
