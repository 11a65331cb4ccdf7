"""Faults on separate hosts, at random moments: each run must end as the undisturbed one did.

A run is submitted to a head and two autoscaled nodes of one core each, which share only MinIO. It
fine-tunes resnet18 after `gcn`. `fixtures/hosts/network.py` says what the machine needs.
"""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import tee
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import psutil
import typer

from weakshot.benchmarks.fixtures.hosts.cloud import BUCKET, Cloud, cloud, upload
from weakshot.benchmarks.fixtures.hosts.network import LAPTOP, Host, isolate
from weakshot.benchmarks.harness.measure import print_machine
from weakshot.benchmarks.harness.tables import print_table
from weakshot.core.rng import generator
from weakshot.data_pipes.storage.files import read_table
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.weights import WEIGHTS, load_tensors
from weakshot.distributed.workers.collectives import TIMEOUT_VARIABLE

STAGES = {"pack": "pack", "embed": "features", "score": "scores", "train": "classifier"}
"""The store's folder for each."""
IMAGES, IMAGE_SIZE = 1100, 40
"""Enough for two shards, so that the workers pack."""
MAX_SCORE_GAP, MAX_WEIGHT_GAP = 1e-4, 1e-4
MAX_TOP1_GAP = 1.0
"""In place of the weights' bound, for a run that took some steps on another number of workers."""
OUTAGE_SECONDS = 10
"""Shorter than a lease, and than the storage's retries."""
DELAY_MS = 20
_LATEST = 0.5  # Of a stage's time, which varies from run to run.
_ATTEMPTS = 3  # A stage may end before its fault comes. Another run then takes what is left.


class Outcome(NamedTuple):
    scores: np.ndarray
    weights: dict[str, Any]
    samples: str
    top1: float

    @classmethod
    def of(cls, out: Location) -> "Outcome":
        scores = read_table(out / "scores.parquet").sort_by("id")["score"].to_numpy()
        digest = _largest(out, "train")[1]["samples_digest"]
        top1 = json.loads((out / "metrics.json").read_bytes())["top1"]
        tensors = load_tensors(out / "model" / WEIGHTS)
        trained = {k: v for k, v in tensors.items() if not k.startswith("calibration.")}
        return cls(scores, trained, digest, top1)


def run_options(data: Location, out: Location) -> list[str]:
    options = ["run", f"--out={out}", "--method=gcn", "--finetune", "--epochs=1", "--workers=2"]
    options += [f"--{role}={data / role}" for role in ("web", "clean", "test")]
    options += ["--backbone=resnet18.a1_in1k", f"--image-size={IMAGE_SIZE}"]
    settings = ["engine.checkpoint_seconds=2", "engine.precision=float32", "train.batch_size=100"]
    return [*options, *(f"--set={setting}" for setting in (*settings, "report.baselines=false"))]


def _largest(out: Location, stage: str) -> tuple[str, dict[str, Any]]:
    """The fingerprint and the facts of that stage for the web images."""
    folders = (out / "store" / STAGES[stage]).glob("*")
    found = {folder.name: json.loads((folder / "done.json").read_bytes()) for folder in folders}
    return max(found.items(), key=lambda pair: pair[1]["timing"]["images"])


# Each fault returns whether there was anything to strike.


def _node(hosts: Cloud, *, leading: bool) -> Host | None:
    """The node that has the command's own process, or else another that is at work."""
    for node in hosts.nodes:
        if bool(_command(node)) == leading and (leading or _workers(node)):
            return node
    return None


def _command(node: Host) -> list[psutil.Process]:
    return node.processes("-m weakshot submitted")


def _workers(node: Host) -> list[psutil.Process]:
    return node.processes("ray::RayTrainWorker") + node.processes("ray::MapActor")


def _killing(find: Callable[[Host], list[psutil.Process]]) -> Callable[[Cloud], bool]:
    def strike(hosts: Cloud) -> bool:
        found = [process for node in hosts.nodes for process in find(node)]
        for process in found[-1:]:
            process.kill()
        return bool(found)

    return strike


def _lose_a_node(hosts: Cloud, *, leading: bool = False) -> bool:
    if node := _node(hosts, leading=leading):
        hosts.lose(node)
    return bool(node)


def _cut_a_node_off(hosts: Cloud) -> bool:
    """It runs on, and the cloud still lists it, until Ray gives it up."""
    if node := _node(hosts, leading=False):
        node.connect(False)
    return bool(node)


@contextmanager
def _nodes_apart(hosts: Cloud) -> Iterator[None]:
    for node in (nodes := hosts.nodes):
        node.isolate(True)
    try:
        yield
    finally:
        for node in nodes:
            node.isolate(False)


def _brief_outages(hosts: Cloud) -> bool:
    """The nodes lose each other and the storage, but not the head."""
    with _nodes_apart(hosts):
        for action, seconds in (("add", OUTAGE_SECONDS), ("delete", 0)):
            for node in hosts.nodes:
                node.run("ip", "route", action, "blackhole", LAPTOP)
            time.sleep(seconds)
    return True


def _drain_a_node(hosts: Cloud) -> bool:
    """SIGTERM, as Kubernetes sends it. The node ends once its work has left it."""
    if node := _node(hosts, leading=False):
        node.processes("ray start")[0].terminate()
    return bool(node)


class Fault(NamedTuple):
    strike: Callable[[Cloud], bool]
    stages: Sequence[str] = ("embed", "train")
    """Work on actors and work in a training group, unless all are named."""


FAULTS = {
    "worker": Fault(_killing(_workers), [*STAGES]),
    "node": Fault(_lose_a_node, [*STAGES]),
    # `submit` starts a job again three times at most, so these two share the stages.
    "command": Fault(_killing(_command), ["pack", "score"]),
    "leading-node": Fault(lambda hosts: _lose_a_node(hosts, leading=True)),
    "partition": Fault(_cut_a_node_off),
    "outage": Fault(_brief_outages),
    "drain": Fault(_drain_a_node),
}


@dataclass
class Bench:
    hosts: Cloud
    folder: Path
    rng: np.random.Generator

    def start(self, name: str, *options: str) -> psutil.Popen:
        run = run_options(BUCKET / "data", BUCKET / name)
        return self.hosts.submit(self.folder / f"{name}.log", *options, "--", *run)

    def row(self, faults: str, name: str, began: float, out: Location | None = None) -> list[str]:
        got, wanted = Outcome.of(out or BUCKET / name), Outcome.of(BUCKET / "undisturbed")
        scores = np.abs(got.scores - wanted.scores).max()
        weights = max(float((got.weights[k] - v).abs().max()) for k, v in wanted.weights.items())
        shrank = "with 1 of 2 workers" in (self.folder / f"{name}.log").read_text()
        near = abs(got.top1 - wanted.top1) <= MAX_TOP1_GAP if shrank else weights <= MAX_WEIGHT_GAP
        same = got.samples == wanted.samples
        passed = same and near and scores <= MAX_SCORE_GAP
        figures = [f"{time.monotonic() - began:.0f} s", f"{scores:.1g}", f"{weights:.1g}"]
        figures += [f"{got.top1:.1f}", "same" if same else "other", "yes" if shrank else "no"]
        return [faults, *figures, "pass" if passed else "FAIL"]

    def quietly(self, title: str, name: str) -> list[str]:
        began = time.monotonic()
        assert self.start(name).wait() == 0, f"See {name}.log"
        return self.row(title, name, began)

    def in_each_stage(self, fault: str) -> Iterator[list[str]]:
        """`submit` is started once: it must outlive every fault by itself."""
        strike, left = FAULTS[fault]
        for name in (f"{fault}-{attempt}" for attempt in range(_ATTEMPTS)):
            began, run = time.monotonic(), self.start(name)
            hit = [stage for stage in left if self._strike(run, name, stage, strike)]
            assert run.wait() == 0, f"See {name}.log"
            yield self.row(f"{fault} in {', '.join(hit) or 'no stage'}", name, began)
            if not (left := [stage for stage in left if stage not in hit]):
                return

    def split(self) -> list[str]:
        """The nodes lose each other for good. The job must fail with its logs, and then resume."""
        began, run = time.monotonic(), self.start("split", f"--env={TIMEOUT_VARIABLE}=20")
        assert self._strike(run, "split", "train", lambda hosts: True)
        with _nodes_apart(self.hosts):
            assert run.wait() == 1, "See split.log"
        assert "A collective failed" in (self.folder / "split.log").read_text()
        assert len((BUCKET / "split" / "logs").glob("*.txt")) == 2
        assert self.start("split").wait() == 0, "See split.log"
        return self.row("split in train, then the same command", "split", began)

    def delayed(self) -> list[str]:
        self.hosts.round_trip_ms = DELAY_MS
        for node in self.hosts.nodes:  # Their replacements get the slow links.
            self.hosts.lose(node)
        return self.quietly(f"{DELAY_MS} ms of delay", "delay")

    def with_a_full_disk(self) -> list[str]:
        """On this machine's own workers. The disk grows after each refusal, and fills again."""
        began, disk, statuses = time.monotonic(), self.folder / "disk", []
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "none", disk], check=True)
        command = [sys.executable, "-m", "weakshot", *run_options(self.folder / "data", disk)]
        with (self.folder / "disk.log").open("wb") as log:
            for size in ("30m", "48m", "250m", "1g"):
                subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)
                statuses.append(subprocess.run(command, stdout=log, stderr=log).returncode)
        assert statuses == [1, 1, 1, 0], statuses
        return self.row("a full disk, 3 times", "disk", began, disk)

    def _strike(
        self, run: psutil.Popen, name: str, stage: str, fault: Callable[[Cloud], bool]
    ) -> bool:
        """Whether the fault came while the stage ran. In training, it waits for a checkpoint."""
        key, facts = _largest(BUCKET / "undisturbed", stage)
        store, due = BUCKET / name / "store", None
        folder = store / STAGES[stage] / key
        while run.poll() is None and not (folder / "done.json").exists():
            begun = (
                folder.glob("checkpoint-*")
                if stage == "train"
                else (store / "locks" / key).exists()
            )
            if begun and due is None:
                latest = _LATEST * facts["timing"]["seconds"] * (stage != "train")
                due = time.monotonic() + self.rng.uniform(0, latest)
            if due is not None and time.monotonic() >= due and fault(self.hosts):
                return True
            time.sleep(0.1)
        return False


def sample(task: Path, folder: Path) -> Path:
    """Whole classes, until there are IMAGES."""
    count = 0
    for class_folder in sorted((task / "web").iterdir()):
        if count < IMAGES:
            count += len([*class_folder.iterdir()])
            for role in ("web", "clean", "test"):
                shutil.copytree(task / role / class_folder.name, folder / role / class_folder.name)
    return folder


def _rows(bench: Bench, cases: Sequence[str]) -> Iterator[list[str]]:
    others = {"split": bench.split, "disk": bench.with_a_full_disk, "delay": bench.delayed}
    yield bench.quietly("none", "undisturbed")
    for case in cases or [*FAULTS, *others]:
        try:
            yield from bench.in_each_stage(case) if case in FAULTS else [others[case]()]
        except AssertionError as error:
            yield [f"{case}: {error}", *[""] * 6, "FAIL"]


def main(
    task: Path,
    out: Annotated[Path, typer.Option(help="A new folder, for the logs.")],
    case: Annotated[list[str] | None, typer.Option(help="Only these faults.")] = None,
    seed: int = 0,
) -> None:
    """Print a row for each disturbed run, and exit with 1 if any ended differently."""
    isolate()
    out = out.resolve()
    out.mkdir(parents=True)
    print_machine()
    with cloud({"CPU": 1}) as hosts:
        upload(sample(task, out / "data"), BUCKET / "data")
        header = ["Faults", "Time", "Score gap", "Weight gap", "Top-1", "Samples", "Shrank", ""]
        found = _rows(Bench(hosts, out, generator(seed, "faults")), case or [])
        shown, judged = tee(found)
        print_table(header, shown)
    raise typer.Exit(any(row[-1] != "pass" for row in judged))
