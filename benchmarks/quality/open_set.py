"""How well `predict` is calibrated, and how well it knows an image of a class that it lacks.

A task holds web/ and test/, and maybe clean/ and base/. Each seed makes two runs: one on all the
classes, and one whose web and clean sets lack the folders of some. Images of those classes that
were filed under another label stay, as they would in a real scrape.
"""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from sklearn.metrics import roc_auc_score

import weakshot
from weakshot.benchmarks.harness.measure import print_machine
from weakshot.benchmarks.harness.probes import Labelled
from weakshot.benchmarks.harness.tables import print_table
from weakshot.core.errors import UsageError
from weakshot.core.objectives.metrics import calibration_error
from weakshot.core.rng import generator
from weakshot.data_pipes.storage.weights import load_calibrated_head
from weakshot.jobs.config import load_config
from weakshot.jobs.inputs.path_use import INPUT, NAME_OR_INPUT, OUTPUT
from weakshot.jobs.output.display import Display
from weakshot.jobs.run.plan import plan_run
from weakshot.jobs.run.run import open_run
from weakshot.jobs.stages.embed import embed

LEFT_OUT_SHARE = 0.25
"""Enough classes that no one of them decides the AUROC, while the task stays much the same."""
MIN_CLASSES = 3
"""One to leave out, and two to tell apart."""
FORMS = {
    "Top-1": "{:.1f}",
    "ECE before": "{:.3f}",
    "ECE after": "{:.3f}",
    "AUROC, maximum softmax": "{:.3f}",
    "AUROC, none_of_these": "{:.3f}",
    "Left out, above 0.5": "{:.0%}",
    "Known, above 0.5": "{:.0%}",
}


def main(
    task: Annotated[Path, typer.Argument(help="Holds web/, test/, and maybe more."), INPUT],
    backbone: Annotated[str | None, typer.Option(metavar="NAME_OR_PATH"), NAME_OR_INPUT] = None,
    image_size: Annotated[int | None, typer.Option(metavar="PX")] = None,
    method: Annotated[str | None, typer.Option(metavar="NAME")] = None,
    seeds: Annotated[int, typer.Option(metavar="N", min=1)] = 3,
    store: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keeps the features."), OUTPUT
    ] = None,
) -> None:
    """Print the calibration and the AUROC on left-out classes, as means over the seeds."""
    roles = ["web", "test", *(role for role in ("clean", "base") if (task / role).is_dir())]
    with tempfile.TemporaryDirectory(prefix="weakshot-") as name:
        scratch = Path(name)
        settings = {"backbone": backbone, "image_size": image_size, "store": store}
        sets = _embedded(settings | {"out": scratch / "embed"} | {r: task / r for r in roles})
        test = sets.pop("test")
        if len(set(test.labels)) < MIN_CLASSES:
            raise UsageError(f"{task / 'test'} needs at least {MIN_CLASSES} classes.")
        sides = {"all sets": sets} if len(sets) > 1 else {}
        if method in (None, "auto", "plain"):  # The others need their clean or base set.
            sides["web alone"] = {"web": sets["web"]}
        rows = []
        for side, given in sides.items():
            trials = [_trial(scratch, given, test, method, seed) for seed in range(seeds)]
            means = zip(FORMS.values(), np.mean(trials, 0), strict=True)
            rows.append([side, *(form.format(mean) for form, mean in means)])
    print_machine()
    print_table([f"{task.resolve().name}, mean of {seeds}", *FORMS], rows)


def _embedded(settings: dict[str, Any]) -> dict[str, Labelled]:
    """Return the features of each set, by role."""
    plan = plan_run(load_config(None, None, settings), display := Display())
    with open_run(plan, display) as (context, splits, config):
        stores = {role: embed(context, splits, config, role) for role in splits}
    return {
        role: Labelled(store.file.read(range(len(store))), store.column("label").astype(str))
        for role, store in stores.items()
    }


def _trial(
    scratch: Path, sets: dict[str, Labelled], test: Labelled, method: str | None, seed: int
) -> list[float]:
    """Return one seed's figures, in the order of FORMS."""

    def train(left_out: np.ndarray) -> Any:
        # The run gets the test set only so that copies of its images stay out of training.
        files = {role: scratch / f"{role}.npz" for role in (*sets, "test")}
        for role, whole in (sets | {"test": test}).items():
            part = whole.only(~np.isin(whole.labels, left_out))
            np.savez(files[role], features=part.features, labels=part.labels)
        settings = files | {"method": method, "seed": seed, "report.baselines": False}
        return weakshot.run(out=scratch / "run", settings=settings, quiet=True)

    def classify(run: Any) -> Any:
        with torch.inference_mode():
            return load_calibrated_head(run.out / "model")(torch.from_numpy(test.features))

    classes = np.unique(test.labels)
    run = train(classes[:0])
    confidence, best = classify(run).logits.softmax(1).max(1)
    hits = np.array(weakshot.load(run.out).classes)[best.numpy()] == test.labels
    figures = [run.metrics["top1"], calibration_error(confidence.numpy(), hits), run.metrics["ece"]]

    left_out = generator(seed, "open set").permutation(classes)
    left_out = left_out[: round(LEFT_OUT_SHARE * len(classes))]
    outputs, strange = classify(train(left_out)), np.isin(test.labels, left_out)
    none, softmax = outputs.none_of_these.numpy(), outputs.logits.double().softmax(1).amax(1)
    figures += [roc_auc_score(strange, score) for score in (-softmax.numpy(), none)]
    return [*figures, np.mean(none[strange] > 0.5), np.mean(none[~strange] > 0.5)]
