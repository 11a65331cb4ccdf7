"""Fitting the automatic settings to what this host has."""

from dataclasses import replace

import torch

from weakshot.core.errors import UsageError
from weakshot.data_pipes.images.decoders import best_decoder, installed
from weakshot.distributed.runtime.devices import (
    best_precision,
    has_unusable_gpu,
    local_device,
    local_gpus,
)
from weakshot.distributed.workers.launch import default_workers
from weakshot.jobs.config.schema import Config
from weakshot.jobs.methods import method_named
from weakshot.jobs.pipeline.schedules import BATCH_SIZE


def fit_to_host(config: Config) -> tuple[Config, list[str]]:
    """Resolve the workers, decoder and precision, with a note for each part that is missing."""
    engine, notes = config.engine, []
    address = config.address
    missing = [name for name in ("Ray", "DeepSpeed") if not installed(name.lower())]
    if missing and address:
        raise UsageError(
            f"--address needs {' and '.join(missing)}, which this host lacks. Use Linux."
        )
    workers = config.workers or default_workers(address)
    if missing:
        asked = f", not on {workers} workers" if workers > 1 else ""
        verb = "is" if len(missing) == 1 else "are"
        notes.append(
            f"{' and '.join(missing)} {verb} not installed, so the job runs in process{asked}."
        )
        workers = 1
    if address is None and 0 < local_gpus() < workers:
        raise UsageError(
            f"--workers {workers} needs as many GPUs, and this host has {local_gpus()}. Use fewer, "
            "or set CUDA_VISIBLE_DEVICES= to run on the CPU."
        )
    if address is None and has_unusable_gpu():
        notes.append(
            f"This torch, built for CUDA {torch.version.cuda}, cannot use the GPU, so the job runs "
            "on the CPU. Update the NVIDIA driver, put its libraries on LD_LIBRARY_PATH, or "
            "install a torch that suits it."
        )
    for section in ("train", "simnet") if method_named(config.method).trains_simnet else ("train",):
        if (
            config.finetune
            and (size := getattr(config, section).batch_size or BATCH_SIZE) < workers
        ):
            raise UsageError(
                f"{section}.batch_size ({size}) is less than --workers ({workers}). The batch is "
                "shared by all workers, so raise it or use fewer."
            )
    if engine.decoder != "torchvision" and best_decoder() != "dali":
        remedy = "On Linux, install weakshot's extra cuda12 or cuda13"
        if engine.decoder == "dali":
            raise UsageError(
                f"engine.decoder is dali, which is not installed. {remedy}; or --set "
                "engine.decoder=torchvision."
            )
        notes.append(f"DALI is not installed, so torchvision decodes the images. {remedy}.")
    if engine.decoder == "auto":
        engine = replace(engine, decoder=best_decoder())
    # On another cluster the workers' hardware decides, and it may not be this host's.
    if engine.precision == "auto" and address is None:
        engine = replace(engine, precision=best_precision(local_device()))
    return replace(config, workers=workers, engine=engine), notes


def describe_placement(config: Config, has_images: bool) -> str:
    engine = config.engine
    where = f"in process on the {'GPU' if local_gpus() else 'CPU'}"
    if config.workers != 1 or config.address:
        trainer = f" with DeepSpeed ZeRO-{engine.zero}" if config.finetune else ""
        where = f"on {config.workers} Ray workers{trainer}"
    how = f"decoder {engine.decoder}, precision {engine.precision}" if has_images else "no backbone"
    return f"{config.method}, {where}; {how}"
