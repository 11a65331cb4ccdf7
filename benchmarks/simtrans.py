"""SimTrans beside plain training, on a task whose wrong labels are known.

python -m weakshot.benchmarks.simtrans frozen|finetune|stored|pair-f1 TASK --out DIR

TASK holds web/, base/, clean/, test/ and truth.csv, whose columns are `path` (from TASK), `given`
and `true`. Learning rates are chosen on clean/, which no run trains on. Test labels and truth.csv
are read only to report.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from sklearn.metrics import roc_auc_score

from weakshot.benchmarks.measure import print_machine, print_table
from weakshot.core.settings import SimNetSettings
from weakshot.data_pipes.files import fingerprint, read_table
from weakshot.data_pipes.storage.locations import Location
from weakshot.distributed.workers import IN_PROCESS, Workers, open_workers
from weakshot.jobs.config import load_config
from weakshot.jobs.display import Display
from weakshot.jobs.finished import Run
from weakshot.jobs.run import carry_out, plan_run
from weakshot.jobs.truth import for_sources, wrong_labels

BACKBONE, IMAGE_SIZE = "resnet18.a1_in1k", 128
Out = Annotated[Path, typer.Option(help="Runs and their shared store. Reuse it to resume.")]

app = typer.Typer(add_completion=False)


@dataclass(frozen=True)
class Bench:
    task: Path
    out: Path
    workers: Workers = IN_PROCESS

    def run(self, settings: Mapping[str, Any]) -> Run:
        flags = {role: self.task / role for role in ("web", "base", "test")} | {
            "val": self.task / "clean",
            "out": self.out / fingerprint(settings),
            "store": self.out / "store",
        }
        shared = {"backbone": BACKBONE, "image_size": IMAGE_SIZE, "workers": self.workers.count}
        shared |= {"method": "simtrans", "report.baselines": False}
        display = Display()
        plan = plan_run(load_config(None, flags, shared | dict(settings)), display)
        return carry_out(plan, display, self.workers)

    def tune(
        self, settings: Mapping[str, Any], name: str, rates: Sequence[float]
    ) -> tuple[float, list[Run]]:
        """The rate with the best validation top-1 (the first of a tie), and every rate's run."""
        runs = [self.run({**settings, name: rate}) for rate in rates]
        return max(zip(rates, runs, strict=True), key=lambda pair: pair[1].metrics["val"]["top1"])[
            0
        ], runs

    def figures(self, run: Run) -> list[str]:
        """Validation top-1, test top-1 and AUROC."""
        validation = f"{run.metrics['val']['top1']:.1f}" if "val" in run.metrics else ""
        return [validation, f"{run.metrics['top1']:.1f}", f"{auroc(self.task, run.out):.3f}"]


def auroc(task: Path, run: Location) -> float:
    """Of `score`, with wrong labels as the positives, over all web images."""
    scores = read_table(run / "scores.parquet")
    truth = for_sources(wrong_labels(task), scores["source"].to_pylist())
    return roc_auc_score(truth, -scores["score"].to_numpy())


@app.command()
def frozen(task: Path, out: Out, seeds: int = 3) -> None:
    """Time the command with its defaults from an empty store, then give more seeds and plain."""
    bench = Bench(task, out)

    def rows() -> Iterator[list[object]]:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out) as cold:
            sets = [f"--{role}={task / role}" for role in ("web", "base", "test")]
            options = [f"--out={cold}", f"--backbone={BACKBONE}", f"--image-size={IMAGE_SIZE}"]
            began = time.perf_counter()
            command = [
                sys.executable,
                "-m",
                "weakshot",
                "run",
                "--method=simtrans",
                *sets,
                *options,
            ]
            subprocess.run(command, check=True, stdout=sys.stderr)
            seconds = time.perf_counter() - began
            run = Run.open(Path(cold))
            yield [f"simtrans, seed 0, in {seconds:.0f} s", *bench.figures(run)]
        for seed in range(1, seeds):
            yield [f"simtrans, seed {seed}", *bench.figures(bench.run({"seed": seed}))]
        rates = (5e-4, 1e-3, 2e-3, 4e-3)
        best, runs = bench.tune({"method": "plain"}, "train.lr", rates)
        for rate, run in zip(rates, runs, strict=True):
            yield [f"plain, lr {rate}" + " (chosen)" * (rate == best), *bench.figures(run)]

    print_machine()
    print_table(["Frozen backbone", "Validation top-1", "Test top-1", "AUROC"], list(rows()))


@app.command()
def finetune(
    task: Path,
    out: Out,
    epochs: int = 5,
    workers: int = 2,
    rate: Annotated[list[float] | None, typer.Option(help="The backbone rates to try.")] = None,
) -> None:
    """Tune plain and SimTrans over the same rates, then switch off each of SimTrans's parts."""
    rates, name = rate or [3e-4, 1e-3], "train.backbone_lr"
    shared, rows = {"finetune": True, "epochs": epochs}, []
    with closing(open_workers(workers, None)) as pool:
        bench = Bench(task, out, pool)
        for method in ("plain", "simtrans"):
            best, runs = bench.tune(shared | {"method": method}, name, rates)
            for tried, run in zip(rates, runs, strict=True):
                rows.append(
                    [method, f"{tried}" + " (chosen)" * (tried == best), *bench.figures(run)]
                )
        for title, off in (
            ("weights only", "simtrans.graph"),
            ("regulariser only", "simtrans.weights"),
        ):
            rows.append(
                [title, f"{best}", *bench.figures(bench.run(shared | {name: best, off: False}))]
            )
    print_machine()
    print_table(["Fine-tuned", "Backbone rate", "Validation top-1", "Test top-1", "AUROC"], rows)


@app.command()
def stored(task: Path, out: Out, epochs: int = 3, image_size: int = 64, seeds: int = 1) -> None:
    """Fine-tune with Eq. 3's similarities from stored features, and from the augmented views."""
    bench, rows = Bench(task, out), []
    shared = {
        "finetune": True,
        "epochs": epochs,
        "image_size": image_size,
        "train.backbone_lr": 1e-3,
    }
    for seed in range(seeds):
        for source in ("stored", "live"):
            run = bench.run(shared | {"seed": seed, "simtrans.graph_features": source})
            rate = run.metrics["stages"]["train classifier"]["images_per_second"]
            rows.append([source, seed, *bench.figures(run)[:2], f"{rate:.0f}"])
    print_machine()
    print_table(["SimNet's features", "Seed", "Validation top-1", "Test top-1", "Images/s"], rows)


@app.command()
def pair_f1(task: Path, out: Out, size: Annotated[list[int] | None, typer.Option()] = None) -> None:
    """Train the head with each M on frozen features, and test it on the novel classes' pairs.

    The first M is trained again with the discriminator on all pairs.
    """
    bench, rows, sizes = Bench(task, out), [], size or [100, 512, 2048]
    default = SimNetSettings.adversarial_pairs
    for count, seen in [(sizes[0], "all"), *((count, default) for count in sizes)]:
        run = bench.run({"simnet.batch_size": count, "simnet.adversarial_pairs": seen})
        pairs = [f"{value:.1f}" for value in run.metrics["pairs"]["novel"]["similar"].values()]
        seconds = run.metrics["stages"]["fit SimNet head"]["seconds"]
        rows.append([count, seen, *pairs, *bench.figures(run)[1:], f"{seconds:.0f} s"])
    print_machine()
    header = ["M", "Discriminator's pairs", "Precision", "Recall", "Pair F1", "Test top-1", "AUROC"]
    print_table([*header, "Fitting"], rows)


if __name__ == "__main__":
    app()
