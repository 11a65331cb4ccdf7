"""The demo: the main job with and without denoising, on data and a net that need no download."""

from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq
from sklearn.metrics import roc_auc_score

from weakshot.distributed.runtime.devices import local_gpus
from weakshot.distributed.workers.launch import open_workers
from weakshot.jobs.config.loading import load_config
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.targets import check_target
from weakshot.jobs.run.plan import plan_run
from weakshot.jobs.run.run import execute
from weakshot.jobs.tools import digits

SETTINGS = {
    "backbone": "test_resnet",
    "image_size": digits.SIZE,
    "finetune": True,
    "workers": min(2, local_gpus() or 2),  # Where there are GPUs, each worker needs its own.
    "epochs": 20,
    "report": {"baselines": False},
    "network": {"pretrained": False, "batch_statistics": True},
    "engine": {"precision": "float32"},
    "augment": {"rotation": 5, "min_scale": 0.9, "flip": False},
    "train": {"lr": 3e-3, "backbone_lr": 3e-3},
    "simnet": {"hidden": 256, "warmup_epochs": 6, "warmup_lr": 3e-3},
}


def run_demo(out: Path, display: Display) -> str:
    """Returns the closing lines."""
    check_target("--out", out, [])
    wrong = digits.write_digits(out / "data")
    shared = {role: out / "data" / role for role in digits.PER_CLASS} | {"store": out / "store"}
    configs = [
        load_config(None, shared | {"method": method, "out": out / method}, SETTINGS)
        for method in ("plain", "simtrans")
    ]
    plans = [
        plan_run(config, shown)
        for config, shown in zip(configs, (display, Display(quiet=True)), strict=True)
    ]
    with closing(open_workers(plans[0].config.workers or 1, None)) as workers:
        plain, simtrans = (execute(plan, display, workers) for plan in plans)
    scores = pq.read_table(simtrans.out / "scores.parquet").to_pydict()
    auroc = roc_auc_score([source not in wrong for source in scores["source"]], scores["score"])
    return (
        f"\n{len(wrong):,} of the {len(scores['score']):,} web images were given a wrong label.\n"
        f"Test accuracy without denoising (plain): {plain.metrics['top1']:.1f}%\n"
        f"Test accuracy with denoising (simtrans): {simtrans.metrics['top1']:.1f}%\n"
        f"AUROC of the scores for the wrong labels: {auroc:.3f}\n\n"
        f"Report: {simtrans.out / 'report.html'}\n"
        f"Scores: {simtrans.out / 'scores.parquet'}\n"
        f"Model:  {simtrans.out / 'model'}\n"
        f"The plain run is in {plain.out}"
    )
