"""A source's frozen features as an .npz, which the benchmarks `scale` and `planted` take.

python -m weakshot.benchmarks.quality.features SRC FILE.npz
"""

import tempfile
from pathlib import Path

import numpy as np
import typer

from weakshot.benchmarks.quality.simtrans import BACKBONE, IMAGE_SIZE
from weakshot.jobs.config.loading import load_config
from weakshot.jobs.output.display import Display
from weakshot.jobs.run.run import open_job, plan_run
from weakshot.jobs.stages.embed import embed


def main(source: str, file: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="weakshot-") as out:
        flags = {"web": source, "out": out, "backbone": BACKBONE, "image_size": IMAGE_SIZE}
        with open_job(plan_run(load_config(None, flags), Display()), Display()) as job:
            store = embed(job, "web", job.backbone)
        features = store.file.read_half(range(len(store)))
        np.savez(file, features=features, labels=store.column("label").astype(str))


if __name__ == "__main__":
    typer.run(main)
