"""What SimTrans's two shortcuts cost in accuracy, on a task whose wrong labels are known.

TASK holds web/, base/, clean/, test/ and truth.csv. No run trains on clean/, which validates.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from sklearn.metrics import roc_auc_score

from weakshot.benchmarks.harness.measure import print_machine
from weakshot.benchmarks.harness.tables import print_table
from weakshot.core.settings import SimNetSettings
from weakshot.data_pipes.storage.files import fingerprint, read_table
from weakshot.data_pipes.storage.locations import Location
from weakshot.jobs.config import load_config
from weakshot.jobs.inputs.truth import for_sources, wrong_labels
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.run_files import Run
from weakshot.jobs.run.plan import plan_run
from weakshot.jobs.run.run import execute

BACKBONE, IMAGE_SIZE = "resnet18.a1_in1k", 128
Out = Annotated[Path, typer.Option(help="Runs and their shared store. Reuse it to resume.")]


@dataclass(frozen=True)
class Bench:
    task: Path
    out: Path

    def run(self, settings: Mapping[str, Any]) -> Run:
        flags = {role: self.task / role for role in ("web", "base", "test")} | {
            "val": self.task / "clean",
            "out": self.out / fingerprint(settings),
            "store": self.out / "store",
        }
        shared = {"backbone": BACKBONE, "image_size": IMAGE_SIZE, "workers": 1}
        shared |= {"method": "simtrans", "report.baselines": False}
        display = Display()
        plan = plan_run(load_config(None, flags, shared | dict(settings)), display)
        return execute(plan, display)

    def figures(self, run: Run) -> list[str]:
        """Validation top-1, test top-1 and AUROC."""
        validation = f"{run.metrics['val']['top1']:.1f}" if "val" in run.metrics else ""
        return [validation, f"{run.metrics['top1']:.1f}", f"{auroc(self.task, run.out):.3f}"]


def auroc(task: Path, run: Location) -> float:
    """Of `score`, with wrong labels as the positives, over all web images."""
    scores = read_table(run / "scores.parquet")
    truth = for_sources(wrong_labels(task), scores["source"].to_pylist())
    return roc_auc_score(truth, -scores["score"].to_numpy())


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
