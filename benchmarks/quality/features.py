"""A source's frozen features as an .npz, which the benchmarks `scale` and `planted` take."""

import tempfile
from pathlib import Path

import numpy as np

from weakshot.benchmarks.quality.simtrans import BACKBONE, IMAGE_SIZE
from weakshot.jobs.config.loading import load_config
from weakshot.jobs.output.display import Display
from weakshot.jobs.run.plan import plan_run
from weakshot.jobs.run.prepare import open_run
from weakshot.jobs.stages.embed import embed


def main(source: str, file: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="weakshot-") as out:
        flags = {"web": source, "out": out, "backbone": BACKBONE, "image_size": IMAGE_SIZE}
        with open_run(plan_run(load_config(None, flags), Display()), Display()) as (
            context,
            splits,
            config,
        ):
            store = embed(context, splits, config, "web")
        features = store.file.read_half(range(len(store)))
        np.savez(file, features=features, labels=store.column("label").astype(str))
