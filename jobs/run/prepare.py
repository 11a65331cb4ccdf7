"""From a `Plan` to a `RunContext` and the `Splits` of its packed sources."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from weakshot.core.errors import UsageError, some
from weakshot.core.models.backbones import BackboneSource
from weakshot.data_pipes.images.normalise import DEFAULT_SHORT_SIDE
from weakshot.distributed.runtime import signals
from weakshot.distributed.workers.base import LOGS, Workers
from weakshot.distributed.workers.launch import open_workers
from weakshot.jobs.config.schema import Config
from weakshot.jobs.inputs.sources import count_classes
from weakshot.jobs.output import run_files
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.logs import logging_to_folder
from weakshot.jobs.output.targets import exclusively
from weakshot.jobs.pipeline.context import RunContext
from weakshot.jobs.pipeline.splits import Splits
from weakshot.jobs.pipeline.store import Store
from weakshot.jobs.run.checks import check_classes
from weakshot.jobs.run.host import describe_placement
from weakshot.jobs.run.plan import Plan
from weakshot.jobs.stages.backbone import locate_backbone, store_backbone
from weakshot.jobs.stages.pack import pack_sources, read_sources


@contextmanager
def open_run(
    plan: Plan, display: Display, workers: Workers | None = None
) -> Iterator[tuple[RunContext, Splits, Config]]:
    """Lock the run directory, and bring the sources into the store.

    The config that it yields has the sizes that follow from the backbone. Without `workers`, those
    that the plan asks for are started when they are first needed, and stopped at the end.
    """
    backbone = locate_backbone(plan.config) if plan.has_images else None
    config, out = _sized(plan.config, backbone) if backbone else plan.config, plan.out
    assert config.workers is not None
    with ExitStack() as stack:
        stack.enter_context(signals.on_signals())
        lock = stack.enter_context(ExitStack())  # It outlasts the workers, which write too.
        if workers is None:
            display.say(describe_placement(config, plan.has_images))
            workers = open_workers(
                config.workers, config.address, config.engine.retries, out / LOGS
            )
            stack.callback(workers.close)
        workers.check()
        lock.enter_context(exclusively(out))
        run_files.claim(out)
        lock.enter_context(logging_to_folder(out))
        store = Store(config.store_folder())
        context = RunContext(
            store, workers, display, profile=out / "profile" if config.profile else None
        )
        for note in plan.notes:
            context.note(note)
        if backbone is None:
            splits = read_sources(context, plan.sources)
        else:
            stored = store_backbone(context, config, backbone)
            splits = pack_sources(context, config, plan.sources, stored)
        _check_readable(context, splits, plan)
        yield context, splits, config


def _sized(config: Config, backbone: BackboneSource) -> Config:
    """Fill in the sizes that follow from the backbone."""
    spec, pack = backbone.spec, config.pack
    if pack.short_side is None:
        pack = replace(
            pack, short_side=max(DEFAULT_SHORT_SIDE, math.ceil(spec.image_size / spec.crop))
        )
    return replace(config, backbone=config.backbone_name, image_size=spec.image_size, pack=pack)


def _check_readable(context: RunContext, splits: Splits, plan: Plan) -> None:
    """Check the classes again, now that packing has shown which files are images."""
    counts, skipped = splits.class_counts(), splits.skipped
    if not skipped:
        check_classes(plan.config, counts)
        return
    try:
        check_classes(plan.config, counts, "readable")
    except UsageError as error:
        first = skipped[0]
        raise UsageError(
            f"{error} {len(skipped):,} files were skipped, such as {first.source} in "
            f"{first.input}: {first.reason}."
        ) from None
    context.note(f"{len(skipped):,} of the files could not be used. skipped.csv gives the reasons.")
    for role, listed in count_classes(plan.sources)[0].items():
        if empty := listed.keys() - counts[role].keys():
            context.note(f"--{role} has no readable image of {some(empty)}.")
