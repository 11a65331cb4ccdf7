"""Kills at random moments, and a full disk: each run must end as the undisturbed one did.

python -m weakshot.benchmarks.faults TASK --out DIR

A run fine-tunes resnet18 after `gcn`, on two nodes of one core each, and suffers a kill in
each of four stages. The full disk is a small tmpfs, which needs the right to mount one.
"""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import psutil
import typer

from weakshot.benchmarks.local_cluster import LocalCluster, local_cluster
from weakshot.benchmarks.measure import print_machine, print_table
from weakshot.core.draws import generator
from weakshot.data_pipes.files import read_table
from weakshot.data_pipes.weights import WEIGHTS, load_tensors

STAGES = {"pack": "pack", "embed": "features", "score": "scores", "train": "classifier"}
"""The store's folder for each."""
VICTIMS = ("worker", "node", "driver")
IMAGES, IMAGE_SIZE = 1100, 40
"""Enough for two shards, so that the workers pack."""
MOST_SCORE_GAP, MOST_WEIGHT_GAP = 1e-4, 1e-4
_TICK = 0.03
_LATEST = 0.7  # Of a stage's time, which varies from run to run.


class Kill(NamedTuple):
    victim: str
    stage: str
    after: float


class Outcome(NamedTuple):
    scores: np.ndarray
    weights: dict[str, Any]
    samples: str


@dataclass
class Bench:
    cluster: LocalCluster
    data: Path

    def start(self, out: Path) -> psutil.Popen:
        command = [sys.executable, "-m", "weakshot", "run", f"--out={out}", "--method=gcn"]
        command += [f"--{role}={self.data / role}" for role in ("web", "clean")]
        command += ["--backbone=resnet18.a1_in1k", f"--image-size={IMAGE_SIZE}", "--finetune"]
        command += ["--epochs=1", "--workers=2", f"--address={self.cluster.address}"]
        command += [
            "--set=engine.checkpoint_seconds=4",
            "--set=train.batch_size=100",
            "--set=report.estimate=false",
        ]
        with (self.data.parent / f"{out.name}.log").open("ab") as log:
            return psutil.Popen(command, env=self.cluster.environment, stdout=log, stderr=log)

    def undisturbed(self, out: Path) -> dict[str, float]:
        """How long each stage has workers for."""
        run, spans = self.start(out), dict.fromkeys(STAGES, 0.0)
        for stage in STAGES:
            spans[stage] = sum(self._busy(run, out, stage))
        assert run.wait() == 0, f"See {out}.log"
        return spans

    def harry(self, out: Path, kills: Mapping[str, Kill]) -> list[Kill]:
        """Finish a run, and return the kills that came before their stage's end.

        Only a killed driver is started again: a run must outlive any other loss by itself.
        """
        run, made = self.start(out), []
        for stage, kill in kills.items():
            for waited in accumulate(self._busy(run, out, stage)):
                if waited >= kill.after and self._kill(kill.victim, run):
                    made.append(kill)
                    run = self.start(out) if kill.victim == "driver" else run
                    break
        assert run.wait() == 0, f"See {out}.log"
        return made

    def _kill(self, victim: str, run: psutil.Popen) -> bool:
        if victim == "driver":
            run.kill()
            run.wait()
        elif not (workers := self.cluster.workers()):
            return False
        elif victim == "worker":
            workers[-1].kill()
        else:
            (node,) = (own for own in self.cluster.nodes if own in workers[-1].parents())
            self.cluster.kill(node)
            self.cluster.add_node(1)
        return True

    def _busy(self, run: psutil.Popen, out: Path, stage: str) -> Iterator[float]:
        """Ticks while the web set's stage runs. Those of training start with its first step."""
        marks = "*/checkpoint-*" if stage == "train" else "*"
        while run.poll() is None and not (found := [*(out / "store" / STAGES[stage]).glob(marks)]):
            time.sleep(_TICK)
        if run.poll() is not None:
            return
        folder = found[0].parent if stage == "train" else found[0]
        last = time.monotonic()
        while run.poll() is None and not (folder / "done.json").exists():
            yield (now := time.monotonic()) - last
            last = now
            time.sleep(_TICK)


def outcome(out: Path) -> Outcome:
    (marker,) = out.glob("store/classifier/*/done.json")
    scores = read_table(out / "scores.parquet").sort_by("id")["score"].to_numpy()
    digest = json.loads(marker.read_bytes())["samples_digest"]
    return Outcome(scores, load_tensors(out / "model" / WEIGHTS), digest)


def compared(got: Outcome, wanted: Outcome) -> list[str]:
    scores = np.abs(got.scores - wanted.scores).max()
    weights = max(float((got.weights[k] - own).abs().max()) for k, own in wanted.weights.items())
    same = got.samples == wanted.samples
    passed = same and scores <= MOST_SCORE_GAP and weights <= MOST_WEIGHT_GAP
    return [
        f"{scores:.1g}",
        f"{weights:.1g}",
        "same" if same else "other",
        "pass" if passed else "FAIL",
    ]


def with_a_full_disk(
    bench: Bench, disk: Path, check: Callable[[Path], list[str]]
) -> Iterator[list]:
    """The disk grows after each refusal, so it fills in stage after stage."""
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "none", disk], check=True)
    try:
        statuses = []
        for size in ("30m", "48m", "250m", "1g"):
            subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)
            statuses.append(bench.start(disk / "full").wait())
        assert statuses == [1, 1, 1, 0], statuses
        yield ["a full disk, 3 times", *check(disk / "full")]
    finally:
        subprocess.run(["umount", disk], check=True)


def _next_kills(
    made: list[Kill], total: int, spans: Mapping[str, float], rng: np.random.Generator
) -> dict[str, Kill]:
    """One for each stage that lacks its share. The victims take turns."""
    kills = {}
    for at, stage in enumerate(STAGES):
        done = sum(kill.stage == stage for kill in made)
        if done * len(STAGES) + at < total:
            victim = VICTIMS[(at + done) % len(VICTIMS)]
            kills[stage] = Kill(victim, stage, rng.uniform(0, _LATEST * spans[stage]))
    return kills


def sample(task: Path, folder: Path) -> Path:
    """Whole classes, until there are IMAGES."""
    count = 0
    for own in sorted((task / "web").iterdir()):
        if count < IMAGES:
            count += len([*own.iterdir()])
            for role in ("web", "clean"):
                shutil.copytree(task / role / own.name, folder / role / own.name)
    return folder


def main(
    task: Path,
    out: Annotated[Path, typer.Option(help="A new folder.")],
    kills: int = 20,
    seed: int = 0,
    full_disk: bool = True,
) -> None:
    out, rng = out.resolve(), generator(seed, "faults")
    out.mkdir(parents=True)
    print_machine()
    with local_cluster([1, 1]) as cluster:
        bench = Bench(cluster, sample(task, out / "data"))
        spans, verdicts = bench.undisturbed(out / "undisturbed"), []
        wanted = outcome(out / "undisturbed")

        def check(run: Path) -> list[str]:
            verdicts.append(cells := compared(outcome(run), wanted))
            shutil.rmtree(run)
            return cells

        def rows() -> Iterator[list]:
            made: list[Kill] = []
            while due := _next_kills(made, kills, spans, rng):
                made += (own := bench.harry(run := out / f"run-{len(verdicts)}", due))
                faults = ", ".join(f"{k.victim} {k.after:.1f} s into {k.stage}" for k in own)
                yield [faults, *check(run)]
            if full_disk:
                yield from with_a_full_disk(bench, out / "disk", check)

        header = ["Faults", "Score gap", "Weight gap", "Samples", ""]
        print_table(header, rows())
    raise typer.Exit(any(cells[-1] != "pass" for cells in verdicts))


if __name__ == "__main__":
    typer.run(main)
