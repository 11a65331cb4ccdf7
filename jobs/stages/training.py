"""What the training stages share: running the loop as a stage, and reading sets as streams."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from weakshot.core.errors import UsageError
from weakshot.core.models.backbones import Backbone
from weakshot.core.objectives.base import Objective
from weakshot.core.progress import Listener
from weakshot.core.settings import NetworkSettings
from weakshot.data_pipes.loader.streams import Images, Stream
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.samples import IDENTITY, Samples
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.store import Artifact
from weakshot.data_pipes.storage.weights import load_backbone, load_spec
from weakshot.distributed.training import checkpoints
from weakshot.distributed.training.loop import Diverged, Training, train
from weakshot.jobs.config import Config
from weakshot.jobs.output.tables import write_csv
from weakshot.jobs.pipeline import RunContext, Splits

LOOP_VERSION = 3
"""Raise it whenever a change to the training loop changes the weights that it gives."""
MIN_RUNG_STEPS = 100
"""A search cuts no training shorter. After 7 or 32 steps, rates that start fast still led the one
that ended best."""


def training_stage(
    context: RunContext,
    config: Config,
    title: str,
    depends: object,
    *,
    build: Callable[[], Objective],
    keep: str,
    streams: Mapping[str, Stream],
    samples: Mapping[str, Sequence[Samples]],
    steps: int,
    backbone: Artifact | None,
    also: Sequence[str] = (),
) -> Artifact:
    """Train a backbone on all workers or, without one, a head on stored features on one.

    Args:
        context: Runs the stage.
        config: Gives the engine's settings and the seed.
        title: The stage's title.
        depends: What the result depends on, besides the steps, the seed, the backbone and how
            images reach it.
        build: Makes the objective. Each worker calls it.
        keep: The objective's submodule to save, which also names the store's folder.
        streams: The batches, by the names under which the objective takes them.
        samples: Each stream's rows, as sets laid end to end, to name a batch that diverged.
        steps: The number of optimiser steps.
        backbone: The backbone that training starts from, or None for a head alone.
        also: Further submodules to save, each in a subfolder of its name.
    """
    workers = context.workers
    # A head that trains beside a backbone keeps all its steps, since they take little time.
    if backbone is not None or not config.finetune:
        cut = max(math.ceil(context.share * steps), MIN_RUNG_STEPS)
        steps = cut if 2 * cut <= steps else steps  # A longer rung would save too little.
    launch, count, image_size = workers.alone, 1, None
    if backbone is not None:
        launch, count = workers.together, workers.count
        image_size = load_spec(backbone.path).image_size
        how = (config.network.batch_statistics, config.engine.precision, config.engine.decoder)
        depends = (depends, backbone.fingerprint, config.augment, how)
    sizes = [stream.sampler.size for stream in streams.values()]

    def run(folder: Location, listener: Listener) -> dict[str, Any]:
        minimum = 2 if backbone and config.network.batch_statistics else 1
        if min(sizes) < minimum * count:
            raise UsageError(
                f"A batch of {min(sizes)} cannot give each of {count} workers the {minimum} "
                "images that it needs. Raise the batch size, or use fewer workers."
            )
        training = Training(
            build,
            streams,
            steps,
            keep,
            folder,
            config.engine,
            config.seed,
            image_size,
            context.trace(title),
            also,
        )
        try:
            end = launch(partial(train, training), listener)
        except Diverged as error:
            raise _with_samples(error, streams, samples, folder / "diverged.csv") from None
        where = {
            "workers": count,
            "deepspeed": bool(backbone) and workers is not workers.in_process,
        }
        return where | {"curves": end.curves, "samples_digest": f"{end.seen:016x}"}

    depends = (depends, steps, config.seed)
    artifact = context.stage(title, keep, LOOP_VERSION, depends, run, steps * sum(sizes))
    checkpoints.remove_all(artifact.path)
    return artifact


def _with_samples(
    error: Diverged,
    streams: Mapping[str, Stream],
    samples: Mapping[str, Sequence[Samples]],
    file: Location,
) -> UsageError:
    rows = []
    for name, stream in streams.items():
        table = pa.concat_tables(part.table.select(IDENTITY) for part in samples[name])
        rows += table.take(stream.sampler.rows(error.step)).to_pylist()
    write_csv(file, IDENTITY, ([*row.values()] for row in rows))
    return UsageError(
        f"{error} Its samples have the ids {', '.join(str(row['id']) for row in rows[:8])}"
        f"{' and more' * (len(rows) > 8)}; {file} lists them. Lower the learning rates (lr and "
        "backbone_lr, under train or simnet)."
    )


def manifest_of(splits: Splits, role: str) -> Manifest:
    """Return a set's images, without the web images that are withheld from training."""
    images = splits[role]
    assert isinstance(images, Manifest)
    return images.only(~images.among(splits.withheld)) if role == "web" else images


def augmented(config: Config, images: Manifest, purpose: str) -> Images:
    """Return a stream's input of random views. Each `purpose` draws different ones."""
    return Images(images, config.augment, config.seed, purpose)


def trainable_backbone(folder: Location, settings: NetworkSettings) -> Backbone:
    """Load a stored backbone, with BatchNorm in the mode that the settings ask for."""
    backbone = load_backbone(folder)
    backbone.batch_statistics = settings.batch_statistics
    return backbone
