"""The search: check it, make what all trials share, run them, and write the results."""

from dataclasses import dataclass, replace

from weakshot.core.errors import UsageError, some
from weakshot.data_pipes.storage.files import fingerprint, write_text
from weakshot.data_pipes.storage.locations import Location, locate
from weakshot.distributed.workers.base import LOGS
from weakshot.distributed.workers.tune import Placement, Report, Suggestions, run_trials
from weakshot.jobs.config.loading import to_yaml, with_settings
from weakshot.jobs.config.schema import Config
from weakshot.jobs.methods import METHODS
from weakshot.jobs.methods.verdict import choose_method
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.targets import check_unclaimed
from weakshot.jobs.output.versions import library_versions
from weakshot.jobs.pipeline.context import Job
from weakshot.jobs.pipeline.fold import Fold
from weakshot.jobs.run.run import Plan, open_job, plan_run, settle
from weakshot.jobs.stages.embed import embed
from weakshot.jobs.tune import validation
from weakshot.jobs.tune.results import Results, describe
from weakshot.jobs.tune.space import MAX_TRIALS, Point, Space
from weakshot.jobs.tune.trial import Trial, shapes_the_backbone, shapes_the_data

TRIALS = 20
_READ_BY = {"simnet": "simtrans", "simtrans": "simtrans", "simnoipro": "simnoipro"}


@dataclass(frozen=True)
class Search:
    kind: str = "random"
    trials: int | None = None
    asha: bool | None = None
    metric: str = "top1"
    validate: str | None = None
    val_classes: Location | None = None
    val_web: str | None = None
    trial_workers: int = 1


def search_settings(
    config: Config, space: Space, how: Search, display: Display, *, dry_run: bool = False
) -> str:
    """Returns a summary."""
    given, space = space.fitted(config)
    way = validation.choose(how.validate or (how.val_web and "base"), given)
    classes = None if how.val_classes is None else validation.read_classes(how.val_classes)
    points = _points(space, how, given.seed)
    plan = _plan(given, space, how, way, display)
    config, out = plan.config, plan.out
    assert config.workers is not None
    check_unclaimed(out, "search.json", ("trials.csv", "trials.svg", "best.yaml"), "search")
    display.say(f"{len(points)} trials, scored by {how.metric} on {validation.DESCRIPTIONS[way]}")
    if dry_run:
        return "Nothing was written."
    with open_job(plan, display) as job:
        folds = None
        if not shapes_the_data([*space.domains]):
            settle(job, plan.marks)
            folds = [_shared(fold, space) for fold in validation.folds_of(job, way, classes)]
        elif job.backbone and config.network.pretrained and not shapes_the_backbone(space.domains):
            config = replace(config, backbone=str(job.backbone.path))  # Workers need no internet.
        job.workers.close()
        identity = fingerprint(space, replace(config, workers=None, address=None), way, classes)
        results = Results(out, space, how.metric, identity, len(points), display)
        chosen: list[Point] | Suggestions = points
        if how.kind == "optuna":
            earlier = results.earlier[: len(points)]
            chosen = Suggestions(space.suggested, earlier, len(points), given.seed + len(earlier))
        where = Placement(
            config.workers or 1,
            how.trial_workers,
            config.address,
            config.engine.retries,
            out / LOGS,
        )
        asha = config.finetune if how.asha is None else how.asha
        trial = Trial(config, how.metric, way, classes, folds)
        run_trials(trial, chosen, asha, where, results.add, display.say)
        best = results.best()
        _write_best(out, replace(given, store=config.store), best)
    return (
        f"Best {how.metric} {best.score:.1f}% with {describe(best.point)}\n"
        f"Trials: {out / 'trials.csv'}\nPlot:   {out / 'trials.svg'}\n"
        f"Next:   weakshot run --config {out / 'best.yaml'}"
    )


def _points(space: Space, how: Search, seed: int) -> list[Point]:
    """Optuna takes only their number."""
    if how.trials is not None and not 1 <= how.trials <= MAX_TRIALS:
        raise UsageError(f"--trials must be from 1 to {MAX_TRIALS:,}, not {how.trials}.")
    if how.kind != "grid":
        return space.random(how.trials or TRIALS, seed)
    if how.trials is not None:
        raise UsageError("A grid tries every point. Leave out --trials, or use --search random.")
    return space.grid()


def _plan(given: Config, space: Space, how: Search, way: str, display: Display) -> Plan:
    """Of a run that has no test set, and no validation set that it does not use."""
    store = given.store or (given.out and str(locate(given.out) / "store"))
    web = given.web and (*given.web, *filter(None, [how.val_web]))
    config = replace(
        given, web=web, test=None, val=given.val if way == "val" else None, store=store
    )
    varied = space.domains.get("method", [config.method])
    methods = {choose_method(name, config.sources()) for name in varied}  # type: ignore[arg-type]
    for name in space.domains:
        if (reader := _READ_BY.get(name.partition(".")[0])) and reader not in methods:
            raise UsageError(
                f"{name} changes nothing under {some(methods)}. Add --method {reader}."
            )
    plan = plan_run(config, display)
    if how.trial_workers > (plan.config.workers or 1):
        raise UsageError(f"--trial-workers {how.trial_workers} needs at least as many --workers.")
    if "simtrans.alpha" in space.domains and not config.finetune:
        plan.notes.append("simtrans.alpha changes nothing without --finetune.")
    return plan


def _shared(job: Job, space: Space) -> Fold:
    """Embed on all the workers, before the trials divide them."""
    config = job.config
    by_features = METHODS[config.method or ""].module not in ("plain", "simtrans")
    if (by_features or not config.finetune) and "features.pca" not in space.domains:
        uses_base = config.generalized or config.method in ("auto", "simtrans")
        for role in job.sets:
            if role != "base" or uses_base:
                embed(job, role, job.backbone)
    return Fold.of(job)


def _write_best(out: Location, given: Config, best: Report) -> None:
    config = replace(with_settings(given, best.point), out=str(out / "best"))
    write_text(out / "best.yaml", to_yaml(config, library_versions(), out))
