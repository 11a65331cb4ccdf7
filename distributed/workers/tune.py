"""Trials on Ray Tune.

Tune keeps nothing: its own state is pickled, and a trial that is run again finds its stages in
the store. A trial holds no workers while it reports, so stopping it early can leak none.
"""

import io
import json
import math
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, redirect_stdout
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.locks import Lease, held_leases, writing_under
from weakshot.distributed.cluster.connect import Cluster, connect, environment
from weakshot.distributed.runtime import signals
from weakshot.distributed.runtime.devices import leased_device, local_gpus
from weakshot.distributed.workers.base import Workers
from weakshot.distributed.workers.failures import WorkerLost
from weakshot.distributed.workers.ray_workers import RayWorkers

REDUCTION = 4  # ASHA promotes one trial in this many from each rung to the next.
BUDGETS = (1, 4, 16)
"""ASHA's rungs. The last is a whole trial."""
MIN_PROMOTED = 3
"""A rung ranks close trials poorly, so successive halving always takes on a few."""
_QUIET = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
}

Point = dict[str, Any]
"""One choice of values for the settings that are searched."""
Trial = Callable[[Point, int, Workers], tuple[float, dict[str, Any]]]
"""The score of a point on a budget, where higher is better, and JSON values that explain it."""


class Report(NamedTuple):
    """A trial's result on one budget. If it failed, `score` is NaN and `error` says why."""

    point: Point
    budget: int
    score: float
    seconds: float
    error: str
    details: dict[str, Any]


Listen = Callable[[Report], None]


class Suggestions(NamedTuple):
    """For Optuna: how to draw a point from one of its trials, and the points to take first."""

    draw: Callable[[Any], Point]
    first: Sequence[Point]
    trials: int
    seed: int


@dataclass(frozen=True)
class TrialResources:
    """Where trials run: `workers` in all, so that `workers // each` trials run at once."""

    workers: int
    each: int
    """The workers of one trial."""
    address: str | None
    retries: int
    logs: Location


def run_trials(
    trial: Trial,
    points: Sequence[Point] | Suggestions,
    asha: bool,
    where: TrialResources,
    listen: Listen,
) -> None:
    """Run a search on Ray Tune, and return when every trial has ended.

    Args:
        trial: Scores a point on a budget, using the workers that it is given.
        points: The points to try, or how Optuna should suggest them.
        asha: Run each trial on rising BUDGETS, and stop the poor ones early.
        where: The cluster, and the workers that each trial takes.
        listen: Called on the driver with each result.

    Raises:
        WorkerLost: If a trial lost its worker more often than `where.retries`.
    """
    with environment(_QUIET), connect(where.workers, where.address, local_gpus()) as cluster:
        run = partial(_tune, trial, where, cluster)
        if asha and not isinstance(points, Suggestions):
            halve(run, points, listen)
        else:
            run(points, BUDGETS if asha else BUDGETS[-1:], listen)


def halve(
    run: Callable[[Sequence[Point], Sequence[int], Listen], None],
    points: Sequence[Point],
    listen: Listen,
) -> None:
    """Successive halving: `run` all the points on one rung, and then the best on the next.

    ASHA suits points that come one by one. Given a list, it would promote early ones for want of
    rivals, about twice as many in all.
    """
    latest: dict[str, Report] = {}

    def record(spent: dict[str, float], report: Report) -> None:
        key = json.dumps(report.point)
        latest[key] = report._replace(seconds=report.seconds + spent.get(key, 0))
        listen(latest[key])

    for budget in BUDGETS:
        promoted = max(MIN_PROMOTED, math.ceil(len(points) / REDUCTION))
        if points and (len(points) > promoted or budget == BUDGETS[-1]):
            run(points, [budget], partial(record, {key: r.seconds for key, r in latest.items()}))
            sound = [r for point in points if not (r := latest[json.dumps(point)]).error]
            points = [r.point for r in sorted(sound, key=lambda r: -r.score)[:promoted]]


def _tune(
    trial: Trial,
    where: TrialResources,
    cluster: Cluster,
    points: Sequence[Point] | Suggestions,
    budgets: Sequence[int],
    listen: Listen,
) -> None:
    """Run each point on the `budgets` in turn, until ASHA stops it."""
    with tempfile.TemporaryDirectory(dir=cluster.scratch, ignore_cleanup_errors=True) as storage:
        body = tune.with_parameters(_as_trial, work=(trial, budgets, where, cluster, held_leases()))
        # A trial that has workers of its own takes nothing, or it would starve them.
        resources: dict[str, float] = cluster.bundle if where.each == 1 else {"memory": 1}
        space, search = _search(points)
        scheduler = ASHAScheduler("budget", max_t=BUDGETS[-1], reduction_factor=REDUCTION)
        settings = tune.TuneConfig(
            metric="score",
            mode="max",
            scheduler=scheduler if len(budgets) > 1 else None,
            max_concurrent_trials=where.workers // where.each,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
            **search,
        )
        run = tune.RunConfig(
            name="search",
            storage_path=storage,
            failure_config=tune.FailureConfig(max_failures=where.retries),
            verbose=0,
            callbacks=[_Relay(listen)],
        )
        trainable = tune.with_resources(body, tune.PlacementGroupFactory([resources]))
        with signals.deferred(), redirect_stdout(io.StringIO()):  # It prints a banner.
            results = tune.Tuner(
                trainable, param_space=space, tune_config=settings, run_config=run
            ).fit()
    for error in results.errors:
        raise WorkerLost(f"A trial lost its worker more often than engine.retries: {error}")


def _search(points: Sequence[Point] | Suggestions) -> tuple[dict[str, Any], dict[str, Any]]:
    """Points travel as JSON, which Tune does not take apart."""
    if not isinstance(points, Suggestions):
        return {"point": tune.grid_search([*map(json.dumps, points)])}, {}
    import optuna
    from ray.tune.search.optuna import OptunaSearch

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    searcher = OptunaSearch(
        partial(_drawn, points.draw), "score", "max", [*points.first], seed=points.seed
    )
    return {}, {"search_alg": searcher, "num_samples": points.trials}


def _drawn(draw: Callable[[Any], Point], trial: Any) -> dict[str, str]:
    return {"point": json.dumps(draw(trial))}


def _as_trial(
    config: dict[str, str],
    work: tuple[Trial, Sequence[int], TrialResources, Cluster, Sequence[Lease]],
) -> None:
    trial, budgets, where, cluster, leases = work
    torch.set_num_threads(cluster.threads)
    with writing_under(leases):
        for result in _rungs(partial(trial, json.loads(config["point"])), budgets, where, cluster):
            tune.report(result)


def _rungs(
    score: Callable[[int, Workers], tuple[float, dict[str, Any]]],
    budgets: Sequence[int],
    where: TrialResources,
    cluster: Cluster,
) -> Iterator[dict[str, Any]]:
    """A fault of the work is a result, so that Tune tries again only what lost its process."""
    began = time.monotonic()
    for budget in budgets:
        result: dict[str, Any] = {
            "budget": budget,
            "score": math.nan,
            "problem": "",
            "fatal": False,
            "details": "{}",
        }
        try:
            with closing(_workers_of_a_trial(where, cluster)) as workers:
                result["score"], details = score(budget, workers)
                result["details"] = json.dumps(details)
        except (UsageError, OSError) as error:
            result |= {"problem": str(error), "fatal": isinstance(error, OSError)}
        except Exception:
            result["problem"] = traceback.format_exc()
        yield result | {"seconds": time.monotonic() - began}
        if result["problem"]:
            return


def _workers_of_a_trial(where: TrialResources, cluster: Cluster) -> Workers:
    if where.each == 1:
        return Workers(leased_device(cluster.gpu))
    return RayWorkers(where.each, None, where.retries, logs=where.logs, cluster=cluster)


class _Relay(tune.Callback):
    def __init__(self, listen: Listen) -> None:
        self._listen = listen

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks.

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        signals.check()

    def on_trial_result(self, *_: Any, trial: Any, result: Any, **__: Any) -> None:  # type: ignore[override]
        if result["fatal"]:  # The storage or a GPU has failed, as it would for other trials.
            raise OSError(result["problem"])
        point, details = json.loads(trial.config["point"]), json.loads(result["details"])
        budget, score, seconds = (result[name] for name in ("budget", "score", "seconds"))
        self._listen(Report(point, budget, score, seconds, result["problem"], details))

    def on_trial_complete(self, *_: Any, trial: Any, **__: Any) -> None:  # type: ignore[override]
        """Tune passes a result that stops its trial here alone."""
        self.on_trial_result(trial=trial, result=trial.last_result)
