"""The main job: pack, score, train, evaluate, report."""

import math
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from weakshot.core.backbones import BackboneSource
from weakshot.core.errors import UsageError
from weakshot.data_pipes.files import read_json
from weakshot.data_pipes.images import DEFAULT_SHORT_SIDE
from weakshot.distributed.workers import Workers, open_workers
from weakshot.jobs import inputs, run_folder
from weakshot.jobs.config import Config
from weakshot.jobs.curves import CurveWriter
from weakshot.jobs.display import Display
from weakshot.jobs.host import describe_placement, fit_to_host
from weakshot.jobs.job import Job
from weakshot.jobs.methods.verdict import choose_method, judge
from weakshot.jobs.report import write_report
from weakshot.jobs.schedules import fit_to_data
from weakshot.jobs.stages.backbone import locate_backbone, store_backbone
from weakshot.jobs.stages.classifier import train_classifier
from weakshot.jobs.stages.evaluate import evaluate_classifier
from weakshot.jobs.stages.pack import SkippedFile, pack_sources
from weakshot.jobs.stages.scores import with_inputs
from weakshot.jobs.store import Store
from weakshot.jobs.targets import check_target


@dataclass(frozen=True)
class Run:
    """A finished run: its directory, and what metrics.json holds."""

    out: Path
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """A config that has passed every check which needs no long work."""

    config: Config
    out: Path
    sources: list[inputs.Source]
    notes: list[str]


def plan_run(config: Config, display: Display) -> Plan:
    """Check everything that is quick to check. Nothing is written."""
    if not config.web:
        raise UsageError(
            "--web is missing. Give a folder with a subfolder of web images per class."
        )
    if config.out is None:
        raise UsageError("--out is missing. Give a folder for the run's results.")
    given, out = config.sources(), Path(config.out)
    method = choose_method(config.method, given)
    if config.generalized and "base" not in given:
        raise UsageError("--generalized classifies the base classes too, so it needs --base.")
    paths = [path for role in given.values() for path in role]
    check_target("--out", out, paths)
    check_target("--store", Path(config.store or out / "store"), paths)
    run_folder.check_run_folder(out)
    fitted, notes = fit_to_host(replace(config, method=method))
    if config.method is None and method == "plain":
        notes.append("Without --base the method is plain, which trains on the labels as they are.")
    if method == "plain" and "base" in given and not config.generalized:
        notes.append(
            "The method is plain, which learns nothing from --base. Try --method simtrans."
        )
    locate_backbone(replace(config, network=replace(config.network, pretrained=False)))
    sources = inputs.find_sources(fitted)
    inputs.check_classes(fitted, inputs.classes_by_role(sources))
    inputs.show_sources(sources, display)
    return Plan(fitted, out, sources, notes)


def carry_out(plan: Plan, display: Display, workers: Workers | None = None) -> Run:
    """Run the stages that the store lacks, and write the run directory."""
    began, out = time.monotonic(), plan.out
    backbone = locate_backbone(plan.config)
    config = _sized(plan.config, backbone)
    assert config.workers is not None
    display.say(describe_placement(config))
    with ExitStack() as stack:
        workers = workers or stack.enter_context(
            closing(open_workers(config.workers, config.address))
        )
        workers.check()
        run_folder.claim(out)
        job = Job(config, Store(Path(config.store or out / "store")), display, workers)
        for note in plan.notes:
            job.note(note)
        job.backbone = store_backbone(job, backbone)
        skipped = pack_sources(job, plan.sources)
        _check_readable(job, plan, skipped)
        inputs.check_base(config, job.sets.get("base"))
        job.config = fit_to_data(config, job.sets)
        job.curves = stack.enter_context(closing(CurveWriter(out / "tensorboard")))
        verdict = judge(job)
        classifier = train_classifier(job, verdict.guidance)
        accuracy = {
            role: evaluate_classifier(job, role, classifier)
            for role in inputs.EVALUATION_ROLES
            if role in job.sets
        }
    metrics = {
        "method": config.method,
        **accuracy.pop("test", {}),
        **accuracy,
        **verdict.metrics,
        "classes": len(classifier.classes),
        "web_images": len(verdict.scores),
        "skipped_files": len(skipped),
        "notes": job.notes,
        "seconds": time.monotonic() - began,
        "stages": job.timings,
    }
    run_folder.write_skipped(out, skipped)
    assert job.origins is not None
    scores = with_inputs(verdict.scores, job.origins)
    write_report(out / "report.html", job, scores, metrics, skipped)
    run_folder.write_results(out, job.config, scores, classifier, metrics)
    return Run(out, read_json(out / "metrics.json", run_folder.RUN_VERSION))


def _sized(config: Config, backbone: BackboneSource) -> Config:
    """Fill in the sizes that follow from the backbone."""
    spec, pack = backbone.spec, config.pack
    if pack.short_side is None:
        pack = replace(
            pack, short_side=max(DEFAULT_SHORT_SIDE, math.ceil(spec.image_size / spec.crop))
        )
    return replace(config, image_size=spec.image_size, pack=pack)


def _check_readable(job: Job, plan: Plan, skipped: list[SkippedFile]) -> None:
    """Check the classes again, now that packing has shown which files are images."""
    if not skipped:
        return
    classes = {role: samples.classes for role, samples in job.sets.items()}
    try:
        inputs.check_classes(job.config, classes, "readable")
    except UsageError as error:
        first = skipped[0]
        raise UsageError(
            f"{error} {len(skipped):,} files were skipped, such as {first.source} in "
            f"{first.input}: {first.reason}."
        ) from None
    job.note(f"{len(skipped):,} of the files could not be used. skipped.csv gives the reasons.")
    for role, listed in inputs.classes_by_role(plan.sources).items():
        if empty := listed - set(classes[role]):
            job.note(f"--{role} has no readable image of {inputs.some(empty)}.")
