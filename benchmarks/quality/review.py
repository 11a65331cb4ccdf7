"""How many answers a review needs: those that the app asks for, against going down the scores."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from matplotlib.figure import Figure
from sklearn.metrics import f1_score

from weakshot.benchmarks.harness.tables import print_table
from weakshot.core.errors import UsageError
from weakshot.core.scoring.review.learner import questions
from weakshot.jobs.inputs.review import Mark
from weakshot.jobs.inputs.truth import for_sources, wrong_labels
from weakshot.jobs.review.beliefs import believe
from weakshot.jobs.review.gallery import Gallery
from weakshot.jobs.review.open_run import OpenRun
from weakshot.jobs.review.verdicts import Review

SHOWN = (0, 40, 80, 160, 320)


def main(
    runs: Annotated[list[Path], typer.Argument(help="Finished runs of auto on a task's web/.")],
    tasks: Annotated[Path, typer.Option(metavar="DIR", help="Has a task of each run's name.")],
    answers: Annotated[int, typer.Option(metavar="N", min=1)] = SHOWN[-1],
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Gets the curves.")] = None,
) -> None:
    """Answer from truth.csv, and follow the F1 over all web images, the answered ones included.

    The runs' own verdicts.csv is neither used nor changed.
    """
    figure, rows = Figure((4.6 * len(runs), 3.2), layout="constrained"), []
    for run, axes in zip(runs, figure.subplots(1, len(runs), squeeze=False)[0], strict=True):
        opened = OpenRun(run.resolve())
        if opened.verdicts.now.marks:
            raise UsageError(f"{run} has verdicts, which its scores may know. Give a fresh run.")
        gallery = opened.gallery
        wrong = for_sources(wrong_labels(tasks / run.name), gallery.web.column("source"))
        asked, down = _asked(gallery, wrong, answers), _down_the_scores(gallery, wrong)
        for count in (count for count in SHOWN if count in asked):
            f1, errors, left = asked[count]
            matched = np.argmax(np.append(down, 1) >= f1 - 1e-9)
            rows.append([run.name, count, f"{f1:.3f}", f"{down[count]:.3f}", matched, errors, left])
        axes.plot([*asked], [f1 for f1, _, _ in asked.values()], label="The app's questions")
        axes.plot(down, label="Going down the scores")
        axes.set(title=run.name, xlabel="Answers", ylabel="F1")
        axes.grid(alpha=0.3)
    header = ["Task", "Answers", "F1", "F1, going down", "Answers to match, going down"]
    print_table([*header, "Errors left, estimated", "True"], [[*map(str, row)] for row in rows])
    if plot:
        figure.axes[0].legend()
        figure.savefig(plot, metadata={"Date": None} if plot.suffix == ".svg" else None)


def _asked(gallery: Gallery, wrong: np.ndarray, most: int) -> dict[int, tuple[float, int, int]]:
    """By the number of answers: the F1, and the estimated and true errors among the rest."""
    marks: dict[int, list[Mark]] = {}
    curve = {}
    while True:
        beliefs = believe(Review(gallery, dict(marks)))
        f1 = f1_score(wrong, beliefs.flagged[gallery.picture_of])
        errors = (1 - beliefs.score, wrong[: len(gallery)])
        estimated, true = (round(float(each[beliefs.open].sum())) for each in errors)
        curve[len(marks)] = f1, estimated, true
        rows = questions(gallery.features, beliefs.score, beliefs.open)
        if len(marks) >= most or not len(rows):
            return curve
        for row in rows.tolist():
            label = gallery.classes[gallery.labels[row]]
            marks[row] = [Mark("", label, "wrong" if wrong[row] else "right", "", "")]


def _down_the_scores(gallery: Gallery, wrong: np.ndarray) -> np.ndarray:
    """The F1 [P + 1] after each answer from the lowest score up. The rest keep the run's flags."""
    flags, order = believe(Review(gallery)).flagged, gallery.score.argsort(kind="stable")
    wrong_files, answer = np.bincount(gallery.picture_of, wrong), wrong[: len(gallery)]

    def running(files: np.ndarray) -> np.ndarray:
        """How many of each picture's `files` are flagged, in all."""
        steps = (files * answer - files * flags)[order]
        return (files * flags).sum() + np.append(0, steps.cumsum())

    return 2 * running(wrong_files) / (running(gallery.copies) + wrong.sum())
