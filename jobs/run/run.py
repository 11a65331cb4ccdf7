"""The main job: pack, score, train, evaluate, report."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from weakshot.core.errors import UsageError, some
from weakshot.core.models.backbones import BackboneSource
from weakshot.data_pipes.images.normalise import DEFAULT_SHORT_SIDE
from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.sources.npz import Archive
from weakshot.data_pipes.storage.locations import Location, locate
from weakshot.distributed.runtime import signals
from weakshot.distributed.workers.base import LOGS, Workers
from weakshot.distributed.workers.launch import open_workers
from weakshot.jobs.config.schema import Config
from weakshot.jobs.inputs import sources
from weakshot.jobs.methods.verdict import choose_method, judge
from weakshot.jobs.output import run_files
from weakshot.jobs.output.curves import open_curves
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.tables import write_csv
from weakshot.jobs.output.targets import check_target, exclusively
from weakshot.jobs.pipeline.context import Job
from weakshot.jobs.pipeline.schedules import fit_to_data
from weakshot.jobs.pipeline.store import Store
from weakshot.jobs.report import write_report
from weakshot.jobs.run import checks
from weakshot.jobs.run.comparisons import compare
from weakshot.jobs.run.finished import Run
from weakshot.jobs.run.host import describe_placement, fit_to_host
from weakshot.jobs.run.results import class_figures, issue_counts, write_results
from weakshot.jobs.stages.backbone import locate_backbone, store_backbone
from weakshot.jobs.stages.classifier import TrainedClassifier, train_classifier
from weakshot.jobs.stages.copies import DUPLICATE_COLUMNS, Copies, settle_copies, with_inputs
from weakshot.jobs.stages.evaluate import evaluate_classifier
from weakshot.jobs.stages.pack import pack_sources, read_sources
from weakshot.jobs.stages.verdicts import Marks, Review, keep_verdicts, match_review, open_marks


@dataclass(frozen=True)
class Plan:
    """A config that has passed every check which needs no long work."""

    config: Config
    out: Location
    sources: list[sources.Source]
    notes: list[str]
    marks: Marks

    @property
    def has_images(self) -> bool:
        return not isinstance(self.sources[0].content, Archive)


def plan_run(
    config: Config,
    display: Display,
    *,
    every_class: bool = False,
    sources: list[sources.Source] | None = None,
) -> Plan:
    """Check everything that is quick to check. Nothing is written. `sources` spares a listing."""
    if not config.web:
        raise UsageError(
            "--web is missing. Give a folder with a subfolder of web images per class."
        )
    if config.out is None:
        raise UsageError("--out is missing. Give a folder for the run's results.")
    given, out = config.sources(), locate(config.out)
    method = choose_method(config.method, given)
    if config.generalized and "base" not in given:
        raise UsageError("--generalized classifies the base classes too, so it needs --base.")
    paths = [spec.location for specs in given.values() for spec in specs]
    check_target("--out", out, paths)
    check_target("--store", locate(config.store or out / "store"), paths)
    run_files.check_run_folder(out)
    run_files.complete_results(out)
    fitted, notes = fit_to_host(replace(config, method=method))
    if method == "simtrans" and config.finetune and config.features.pca:
        raise UsageError(
            "features.pca cannot be used on SimNet's features with --finetune. Drop one."
        )
    if method == "plain" and "base" in given and not config.generalized:
        notes.append("The method is plain, which learns nothing from --base. Try --method auto.")
    marks = open_marks(out, config.reviewed)
    sources = sources or sources.find_sources(config)
    if config.backbone and not isinstance(sources[0].content, Archive):
        locate_backbone(replace(config, network=replace(config.network, pretrained=False)))
    counts, spellings = sources.count_classes(sources)
    checks.check_labels(counts["web"])
    if all(source.is_counted for source in sources):
        checks.check_classes(checks.with_catch_all(fitted, counts["web"]), counts)
    sources.show_sources(sources, display)
    sources.show_classes(counts, display, every=every_class)
    return Plan(fitted, out, sources, notes + spellings, marks)


@contextmanager
def open_job(plan: Plan, display: Display, workers: Workers | None = None) -> Iterator[Job]:
    """Bring the sources into the store, and yield the job."""
    backbone = locate_backbone(plan.config) if plan.has_images else None
    config = _sized(plan.config, backbone) if backbone else plan.config
    assert config.workers is not None
    if workers is None:
        display.say(describe_placement(config, plan.has_images))
    with ExitStack() as stack:
        stack.enter_context(signals.on_signals())
        lock = stack.enter_context(ExitStack())  # It outlasts the workers, which write too.
        if workers is None:
            workers = open_workers(
                config.workers, config.address, config.engine.retries, display.say, plan.out / LOGS
            )
            stack.callback(workers.close)
        workers.check()
        lock.enter_context(exclusively(plan.out))
        run_files.claim(plan.out)
        job = Job(config, Store(locate(config.store or plan.out / "store")), display, workers)
        for note in plan.notes:
            job.note(note)
        if backbone is None:
            read_sources(job, plan.sources)
        else:
            job.backbone = store_backbone(job, backbone)
            pack_sources(job, plan.sources)
            _check_readable(job, plan)
        job.profile = plan.out / "profile" if config.profile else None
        yield job


def execute(
    plan: Plan,
    display: Display,
    workers: Workers | None = None,
    when_written: Callable[[], None] = lambda: None,
) -> Run:
    """Run the stages that the store lacks, and write the run directory.

    `when_written` is called while no other command can yet have changed that directory.
    """
    began, out = time.monotonic(), plan.out
    with open_job(plan, display, workers) as job, open_curves(out) as job.curves:
        review, copies = settle(job, plan.marks)
        verdict = judge(job)
        classifier = train_classifier(job, verdict.guidance)
        accuracy, by_class = _accuracy(job, classifier)
        if workers is None:
            job.workers.close()
        if job.config.profile and not job.traces:
            job.note("--profile had no embedding or training to trace. Give it a new --store.")
        judged, origins = copies.overruled(verdict.scores), job.origins["web"]
        scores = Samples(with_inputs(copies.everyone(judged), origins))
        metrics = {
            "method": job.config.method,
            **accuracy,
            **verdict.metrics,
            "classes": len(classifier.classes),
            "web_images": len(scores),
            **issue_counts(scores),
            "duplicates": copies.metrics,
            "skipped_files": len(job.skipped),
            "notes": job.notes,
            "stages": job.timings,
            "per_class": class_figures(scores, judged.per_class, by_class),
        }
        with run_files.new_results(out) as folder:
            keep_verdicts(folder, out, plan.marks, review)
            job.curves.save(folder / "tensorboard")
            write_csv(folder / "duplicates.csv", DUPLICATE_COLUMNS, copies.rows(job.origins))
            shown, marks = Samples(with_inputs(judged.table, origins)), [*review.applied.values()]
            write_report(folder / "report.html", job, shown, copies, marks, metrics)
            metrics["seconds"] = time.monotonic() - began
            write_results(folder, out, job, scores.table, classifier, metrics)
        when_written()
        return Run.open(out)


def _accuracy(job: Job, classifier: TrainedClassifier) -> tuple[dict[str, Any], dict[str, Any]]:
    """The figures for metrics.json, and the test set's by class."""
    found = {
        role: dict(evaluate_classifier(job, role, classifier))
        for role in checks.EVALUATION_ROLES
        if role in job.sets
    }
    test = found.pop("test", {})
    by_class = test.pop("per_class", {})
    return test | found | compare(job, classifier), by_class


def settle(job: Job, marks: Marks) -> tuple[Review, Copies]:
    """Ready an opened job for its method: apply the review, and fit it to what copies leave."""
    job.config = checks.with_catch_all(job.config, job.sets["web"].classes)
    review = match_review(job, marks)
    copies = settle_copies(job, review.applied)
    checks.check_base(job.config, job.sets.get("base"))
    job.config = fit_to_data(job.config, job.sets)
    return review, copies


def _sized(config: Config, backbone: BackboneSource) -> Config:
    """Fill in the sizes that follow from the backbone."""
    spec, pack = backbone.spec, config.pack
    if pack.short_side is None:
        pack = replace(
            pack, short_side=max(DEFAULT_SHORT_SIDE, math.ceil(spec.image_size / spec.crop))
        )
    return replace(config, backbone=config.backbone_name, image_size=spec.image_size, pack=pack)


def _check_readable(job: Job, plan: Plan) -> None:
    """Check the classes again, now that packing has shown which files are images."""
    classes = {role: samples.classes for role, samples in job.sets.items()}
    if not (skipped := job.skipped):
        checks.check_classes(job.config, classes)
        return
    try:
        checks.check_classes(job.config, classes, "readable")
    except UsageError as error:
        first = skipped[0]
        raise UsageError(
            f"{error} {len(skipped):,} files were skipped, such as {first.source} in "
            f"{first.input}: {first.reason}."
        ) from None
    job.note(f"{len(skipped):,} of the files could not be used. skipped.csv gives the reasons.")
    for role, listed in sources.count_classes(plan.sources)[0].items():
        if empty := listed.keys() - set(classes[role]):
            job.note(f"--{role} has no readable image of {some(empty)}.")
