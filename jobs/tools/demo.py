"""The demo: the default method on digits with planted noise. It downloads nothing.

`auto` judges on a backbone's features, so a tiny one is first trained on the clean base classes.
"""

from pathlib import Path

from weakshot.data_pipes.storage.files import read_table
from weakshot.jobs.config import load_config
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.targets import check_target
from weakshot.jobs.run.finished import run_unless_finished
from weakshot.jobs.tools import digits

PRETRAINING = {
    "method": "plain",
    "backbone": "test_resnet",
    "image_size": digits.SIZE,
    "finetune": True,
    "workers": 1,  # Starting Ray would take longer than training this network.
    "epochs": 10,
    "network": {"pretrained": False, "batch_statistics": True},
    "engine": {"precision": "float32"},
    "augment": {"rotation": 5, "min_scale": 0.9, "flip": False},
    "train": {"lr": 3e-3, "backbone_lr": 3e-3},
}


def run_demo(out: Path, display: Display) -> str:
    """Write the digits, train a backbone and do a run, all under `out`. Return a summary."""
    check_target("--out", out, [])
    wrong, data = digits.write_digits(out / "data"), out / "data"
    display.say("Training a small backbone on the clean base classes")
    config = load_config(None, {"web": data / "base", "out": out / "backbone"}, PRETRAINING)
    backbone = run_unless_finished(config, Display(quiet=True)).out / "model"
    flags: dict[str, object] = {role: data / role for role in ("web", "base", "clean", "test")}
    flags |= {"backbone": backbone, "out": out / "run", "workers": 1}
    run = run_unless_finished(load_config(None, flags), display)
    rows = read_table(run.out / "scores.parquet").to_pylist()
    flagged = {row["source"] for row in rows if row["issue"] in ("mislabeled", "outlier")}
    return (
        f"\n{len(wrong):,} of the {len(rows):,} web images were given a wrong label.\n"
        f"weakshot flagged {len(flagged):,}, of which {len(flagged & wrong):,} are among those.\n"
        f"Test accuracy without denoising (plain): {run.metrics['baselines']['plain']:.1f}%\n"
        f"Test accuracy with denoising ({run.metrics['method']}): {run.metrics['top1']:.1f}%\n\n"
        f"Report: {run.out / 'report.html'}\n"
        f"Scores: {run.out / 'scores.parquet'}\n"
        f"Model:  {run.out / 'model'}"
    )
