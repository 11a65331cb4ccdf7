"""The relevance methods' quality, by the number of verified images.

python -m weakshot.benchmarks.relevance TASK --out DIR

TASK holds web/, clean/, clean20/, test/ and truth.csv. This also writes DIR/web.npz, which the
benchmark `scale` takes as real features.
"""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow.parquet as pq
import typer
from sklearn.metrics import roc_auc_score

import weakshot
from weakshot.benchmarks.measure import print_machine, print_table
from weakshot.benchmarks.simtrans import BACKBONE, IMAGE_SIZE, Out, auroc
from weakshot.benchmarks.truth import wrong_labels
from weakshot.core.draws import generator
from weakshot.core.relevance.scorers import SCORERS
from weakshot.data_pipes.features import FeatureStore
from weakshot.jobs.config import load_config
from weakshot.jobs.display import Display
from weakshot.jobs.job import Job
from weakshot.jobs.run import open_job, plan_run
from weakshot.jobs.stages.embed import embed

SHOTS = (1, 2, 5, 10, 20)


def main(
    task: Path,
    out: Out,
    trials: int = 5,
    method: Annotated[list[str] | None, typer.Option(help="Default: all.")] = None,
) -> None:
    """Run both methods on clean/, then every method on k shots drawn from clean20/."""
    shared = {"web": task / "web", "test": task / "test", "store": out / "store", "workers": 1}
    shared |= {
        "backbone": BACKBONE,
        "image_size": IMAGE_SIZE,
        "out": out / "run",
        "report.baselines": False,
    }
    print_machine()
    variants: list[tuple[str, dict[str, Any]]] = [
        ("simnoipro", {}),
        ("simnoipro", {"relevance.rescale": False}),
        ("simnoipro", {"train.classifier": "prototype"}),
        ("gcn", {}),
        ("gcn", {"relevance.rescale": True}),
        ("gcn", {"train.classifier": "prototype"}),
    ]
    rows = []
    for name, settings in variants:
        run = weakshot.run(clean=task / "clean", method=name, settings=shared | settings)
        changed = ", ".join(f"`{key}={value}`".lower() for key, value in settings.items())
        rows.append([name, changed, f"{run.metrics['top1']:.1f}", f"{auroc(task, run.out):.3f}"])
    print_table(["The task's own 5 shots", "Changed", "Top-1", "AUROC"], rows)

    display = Display()
    with open_job(
        plan_run(load_config(None, {"clean": task / "clean20"}, shared), display), display
    ) as job:
        stores = _export(job, out)
    wrong_by_path = wrong_labels(task)
    wrong = [wrong_by_path[f"web/{source}"] for source in stores["web"].column("source")]
    rows = [
        [name, *(_cell(name, shots, trials, stores["clean"], wrong, out) for shots in SHOTS)]
        for name in method or SCORERS
    ]
    print_table(
        [f"Top-1 ± standard deviation, AUROC; {trials} trials", *(f"k = {k}" for k in SHOTS)], rows
    )


def _export(job: Job, out: Path) -> dict[str, FeatureStore]:
    stores = {role: embed(job, role, job.backbone) for role in job.sets}
    for role in ("web", "test"):
        _save(out / f"{role}.npz", stores[role], np.arange(len(stores[role])))
    return stores


def _save(path: Path, store: FeatureStore, rows: np.ndarray) -> None:
    np.savez(path, features=store.file[rows], labels=store.column("label")[rows].astype(str))


def _cell(
    method: str, shots: int, trials: int, clean: FeatureStore, wrong: list[bool], out: Path
) -> str:
    top1, aurocs = [], []
    for trial in range(trials):
        rng = generator(trial, "shots")
        drawn = [rng.permutation(rows)[:shots] for rows in clean.class_rows()]
        _save(out / "clean.npz", clean, np.concatenate(drawn))
        sets = {role: out / f"{role}.npz" for role in ("web", "clean", "test")}
        run = weakshot.run(
            out=out / "run",
            store=out / "store",
            method=method,
            seed=trial,
            workers=1,
            settings=sets | {"report.baselines": False},
            quiet=True,
        )
        scores = pq.read_table(run.out / "scores.parquet").to_pydict()
        top1.append(run.metrics["top1"])
        aurocs.append(
            roc_auc_score([not wrong[int(row)] for row in scores["source"]], scores["score"])
        )
    return f"{np.mean(top1):.1f} ± {np.std(top1, ddof=trials > 1):.1f}, {np.mean(aurocs):.3f}"


if __name__ == "__main__":
    typer.run(main)
