"""The main job, from top to bottom: pack, remove copies, score, train, evaluate and report."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from weakshot.data_pipes.samples import Samples
from weakshot.distributed.workers.base import Workers
from weakshot.jobs.config.schema import Config
from weakshot.jobs.output.curves import open_curves
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.run_files import Run, new_results
from weakshot.jobs.output.tables import write_csv
from weakshot.jobs.pipeline.context import RunContext
from weakshot.jobs.pipeline.splits import EVALUATION_ROLES, Splits
from weakshot.jobs.report.page import write_report
from weakshot.jobs.run.comparisons import compare
from weakshot.jobs.run.fit import fit
from weakshot.jobs.run.plan import Plan
from weakshot.jobs.run.prepare import open_run
from weakshot.jobs.run.results import class_figures, issue_counts, write_results
from weakshot.jobs.stages.classifier import TrainedClassifier
from weakshot.jobs.stages.copies import DUPLICATE_COLUMNS, remove_copies, with_inputs
from weakshot.jobs.stages.evaluate import evaluate_classifier
from weakshot.jobs.stages.verdicts import keep_verdicts, match_review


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
    with open_run(plan, display, workers) as (context, splits, config), open_curves(out) as curves:
        context = replace(context, curves=curves)
        review = match_review(context, splits, config, plan.marks)
        splits, copies = remove_copies(context, splits, config, review.applied)
        config, scoring, classifier = fit(context, splits, config)
        accuracy, by_class = _evaluate(context, splits, config, classifier)
        if workers is None:  # The rest needs none, so a cluster gets them back now.
            context.workers.close()
        if config.profile and not context.record.traces:
            context.note("--profile had no embedding or training to trace. Give it a new --store.")

        # The method judged one copy of each picture. scores.parquet has a row for every file.
        judged, origins = copies.overruled(scoring.scores), splits.origins["web"]
        scores = Samples(with_inputs(copies.everyone(judged), origins))
        metrics = {
            "method": config.method,
            **accuracy,
            **scoring.metrics,
            "classes": len(classifier.classes),
            "web_images": len(scores),
            **issue_counts(scores),
            "duplicates": copies.metrics,
            "skipped_files": len(splits.skipped),
            "notes": context.record.notes,
            "stages": context.record.timings,
            "per_class": class_figures(scores, judged.per_class, by_class),
        }
        with new_results(out) as folder:
            keep_verdicts(folder, out, plan.marks, review)
            curves.save(folder / "tensorboard")
            write_csv(folder / "duplicates.csv", DUPLICATE_COLUMNS, copies.rows(splits.origins))
            shown, marks = Samples(with_inputs(judged.table, origins)), [*review.applied.values()]
            write_report(context, splits, config, folder, shown, copies, marks, metrics)
            metrics["seconds"] = time.monotonic() - began
            write_results(splits, config, folder, out, scores.table, classifier, metrics)
        when_written()
        return Run.open(out)


def _evaluate(
    context: RunContext, splits: Splits, config: Config, classifier: TrainedClassifier
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The accuracies for metrics.json, and the test set's by class."""
    roles = [role for role in EVALUATION_ROLES if role in splits]
    by_role = {
        role: dict(evaluate_classifier(context, splits, config, role, classifier)) for role in roles
    }
    test = by_role.pop("test", {})
    by_class = test.pop("per_class", {})
    return test | by_role | compare(context, splits, config, classifier), by_class
