"""One run on one worker: vary the data, apply a method, and measure it."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from weakshot.core.errors import UsageError
from weakshot.core.objectives.metrics import label_ranks, pair_counts, pair_metrics, top_k
from weakshot.core.progress import Event
from weakshot.core.rng import generator
from weakshot.data_pipes.loader.samplers import ClassBatches
from weakshot.data_pipes.storage.locations import Location
from weakshot.distributed.runtime.context import WorkerContext
from weakshot.distributed.workers.base import Workers
from weakshot.jobs.methods.baselines import BASELINES
from weakshot.jobs.methods.baselines.trainer import BaselineTrainer
from weakshot.jobs.methods.verdict import judge
from weakshot.jobs.output.display import Display
from weakshot.jobs.pipeline.context import Job
from weakshot.jobs.pipeline.schedules import fit_to_data
from weakshot.jobs.reproduce import figures
from weakshot.jobs.reproduce.plan import PROBES, Run
from weakshot.jobs.reproduce.prepare import Prepared, preparation_key
from weakshot.jobs.reproduce.variations import UNKNOWN, draw_shots, true_numbers, vary
from weakshot.jobs.run import checks
from weakshot.jobs.stages import evaluate
from weakshot.jobs.stages.classifier import train_classifier
from weakshot.jobs.stages.simnet import train_simnet
from weakshot.jobs.stages.subsets import keep_only

Result = dict[str, Any]
"""`metrics`, `notes`, `seconds` and maybe `chosen`; or `failed`, with the reason."""


class RunTask(NamedTuple):
    key: str
    run: Run
    figure: tuple[str, list[str], Location] | None = None
    """Its kind, the preferred classes and its file."""


@dataclass(frozen=True)
class RunExecutor:
    preparations: Mapping[str, Prepared]
    aloud: bool

    def __call__(self, task: RunTask, worker: WorkerContext) -> None:
        """The result travels as an event, so that the table grows while other runs go on."""
        began = time.monotonic()
        try:
            result = self._execute(task, Workers(worker.world.device)) | {
                "seconds": time.monotonic() - began
            }
        except UsageError as error:  # Such as a loss that diverged: the other cells still count.
            result = {"failed": str(error)}
        except (torch.OutOfMemoryError, MemoryError):
            result = {"failed": "It ran out of memory. Lower the batch sizes or --image-size."}
        worker.report(Event(note=json.dumps([task.key, result])))

    def _execute(self, task: RunTask, workers: Workers) -> Result:
        run, prepared = task.run, self.preparations[preparation_key(task.run)]
        job = _job(run, prepared, Display(quiet=not self.aloud), workers)
        if run.method in PROBES:
            metrics = {"count": _count, "simnet": _simnet, "guess": _guess}[run.method](job)
        else:
            trained = checks.trained_classes(job.config, job.sets)
            keep_only(job, "test", job.sets["test"].labels(trained) >= 0)
            metrics = (
                _baseline(job, run.method)
                if run.method in BASELINES
                else _method(job, prepared, task)
            )
        return {"metrics": metrics, "notes": [*prepared.notes, *job.notes]}


def _method(job: Job, prepared: Prepared, task: RunTask) -> dict[str, Any]:
    verdict = judge(job)
    found = evaluate.evaluate_classifier(job, "test", train_classifier(job, verdict.guidance))
    metrics, scores = {k: v for k, v in found.items() if k != "per_class"}, verdict.scores
    if prepared.known.truth is not None:
        true = true_numbers(job, scores, prepared.known)
        right = (true == scores.labels(scores.classes))[true != UNKNOWN]
        if 0 < right.sum() < len(right):
            metrics["auroc"] = float(roc_auc_score(right, scores.column("score")[true != UNKNOWN]))
    if task.figure:
        figures.draw(job, scores, prepared.images, *task.figure)
    return metrics | verdict.metrics


def _job(run: Run, prepared: Prepared, display: Display, workers: Workers) -> Job:
    filled = ("backbone", "image_size", "pack", "engine", "store")
    config = replace(run.config, **{name: getattr(prepared.config, name) for name in filled})
    job = prepared.folds[run.validates and True in prepared.folds].job(config, display, workers)
    val = job.sets.get("val")
    job.sets = {role: own for role, own in job.sets.items() if role in run.roles}
    stands_in = run.validates and True not in prepared.folds
    if stands_in and val is not None:
        job.sets["test"] = val
    vary(job, run.data, prepared.known)
    if "clean" in job.sets:
        draw_shots(job, run.data.shots, prepared.known, hold_out=stands_in and val is None)
    checks.check_base(config, job.sets.get("base"))
    job.config = fit_to_data(config, job.sets)
    return job


def _baseline(job: Job, name: str) -> dict[str, float]:
    keep_only(job, "web", ~job.sets["web"].among(job.withheld))
    module, _, function = BASELINES[name].function.rpartition(".")
    logits = getattr(import_module(f"weakshot.jobs.methods.baselines.{module}"), function)(
        trainer := BaselineTrainer(job)
    )
    labels = torch.from_numpy(job.sets["test"].labels(trainer.train.classes))
    # A class whose images were all withheld is never predicted.
    ranks = torch.where(labels < 0, 1 << 30, label_ranks(logits.cpu(), labels.clamp_min(0))).numpy()
    return {"top1": top_k(ranks, 1), "top5": top_k(ranks, 5), "images": len(ranks)}


def _count(job: Job) -> dict[str, Any]:
    counts = {}
    for part, role in (("base", "base"), ("novel", "web")):
        classes = job.sets[role].classes
        tested = int((job.sets["test"].labels(classes) >= 0).sum())
        means = {"train": len(job.sets[role]) / len(classes), "test": tested / len(classes)}
        counts[part] = {"classes": len(classes), **means}
    return counts


def _simnet(job: Job) -> dict[str, Any]:
    return {"pairs": evaluate.evaluate_pairs(job, "test", train_simnet(job))}


def _guess(job: Job) -> dict[str, Any]:
    labels, rng = (
        job.sets["test"].labels(job.sets["web"].classes),
        generator(job.config.seed, "guess"),
    )
    sampler = ClassBatches(labels, evaluate.PAIR_BATCH, evaluate.PAIR_CLASSES, 0, "pairs")
    counts = torch.zeros(2, 2, dtype=torch.int64)
    for rows in map(sampler.rows, range(evaluate.PAIR_BATCHES)):
        coins = rng.standard_normal((len(rows), len(rows)), np.float32)
        counts += pair_counts(*map(torch.from_numpy, (coins, labels[rows], rows)))
    return {"pairs": {"novel": pair_metrics(counts)}}
