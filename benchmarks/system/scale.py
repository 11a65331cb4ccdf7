"""Whole runs on made-up features, at the papers' scale."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import torch
import typer
from sklearn.metrics import roc_auc_score

from weakshot.benchmarks.fixtures.mixtures import RELEVANT, Mixer, skewed_sizes
from weakshot.benchmarks.harness.measure import print_machine, watch
from weakshot.benchmarks.harness.tables import print_table
from weakshot.data_pipes.loader.features import UnitRows, open_features
from weakshot.data_pipes.storage.files import read_json, read_table
from weakshot.distributed.tasks.graphs import NeighbourFiles

K = 50
SHOWN = ("read web", "find neighbours", "score", "train classifier")


def scale(
    features: Path,
    total: int = 9_720_000,
    classes: int = 365,
    largest: int = 400_000,
    workers: int = 1,
    method: Annotated[
        str, typer.Option(help="One, or several with commas between.")
    ] = "auto,simnoipro",
    estimate: bool = False,
    exact: bool = False,
    keep: Annotated[Path | None, typer.Option(help="A folder to work in, and resume from.")] = None,
) -> None:
    """Time `weakshot run` on made-up features, from .npz files to the report.

    The methods share a store. A stage that one reuses counts with its first time and memory.
    """
    mixer, sizes, rows = Mixer.read(features), skewed_sizes(total, classes, largest), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = (keep or Path(scratch)) / f"{total}-{classes}-{largest}{'-exact' * exact}"
        if not (folder / "clean.npz").exists():
            folder.mkdir(parents=True, exist_ok=True)
            mixer.write(folder / "web.npz", sizes, RELEVANT, 0)
            mixer.write(folder / "clean.npz", [5] * classes, 1, 1)
        options = ["run", "--web=web.npz", "--clean=clean.npz", "--store=store"]
        options += [f"--workers={workers}", f"--set=report.estimate={estimate}"]
        options += [f"--set=relevance.exact={exact}"]
        for name in method.split(","):
            run = Path(tempfile.mkdtemp(prefix=name, dir=scratch))
            seconds, peak = watch([*options, f"--method={name}", f"--out={run}"], folder)
            stages = read_json(run / "metrics.json", 1)["stages"]
            auroc = _auroc(run, mixer.truth(sizes, RELEVANT, 0))
            rows.append([name, *_costs(stages, seconds, peak / 2**30), f"{auroc:.4f}"])
        recall = _recall(folder / "store", total)
    print_machine()
    print(f"{total:,} features in {classes} classes, the largest of {largest:,}.", end=" ")
    print(f"Its neighbours' recall@{K} is {recall:.3f}.\n")
    print_table(["Method", *SHOWN, "In all", "Peak memory", "AUROC"], rows)


def _costs(stages: dict[str, Any], seconds: float, gib: float) -> list[str]:
    reused = [stage for stage in stages.values() if stage["reused"]]
    seconds += sum(stage["seconds"] for stage in reused)
    gib = max([gib, *(stage["peak_memory_gib"] for stage in reused)])
    shown = [f"{stages[name]['seconds']:.0f} s" if name in stages else "" for name in SHOWN]
    return [*shown, f"{seconds:.0f} s", f"{gib:.1f} GiB"]


def _auroc(run: Path, truth: np.ndarray) -> float:
    scores = read_table(run / "scores.parquet", ["source", "score"])
    return roc_auc_score(truth[scores["source"].cast(pa.int64())], scores["score"].to_numpy())


def _recall(store: Path, total: int) -> float:
    """Of the stored lists of 500 rows of the largest class, against a float64 search."""
    web = next(s for s in map(open_features, (store / "npz").iterdir()) if len(s) == total)
    rows, cpu = max(web.class_rows(), key=len), torch.device("cpu")
    v = UnitRows(web.file, web.mean).read(rows, cpu).double()
    chosen = torch.linspace(0, len(v) - 1, 500).long()
    exact = (v[chosen] @ v.T).scatter_(1, chosen[:, None], -torch.inf).topk(K).indices
    stored = NeighbourFiles(next((store / "neighbours").iterdir())).read(rows, cpu).index[chosen]
    return (exact[:, :, None] == stored[:, None]).any(2).float().mean().item()
