"""`auto` beside cleanlab and an oracle, all on the same features.

A task holds web/ and test/, maybe clean/ and base/, and truth.csv, whose columns are `path` (from
the task's folder), `given` and `true`. That file reaches only the oracle, the figures, and the
choice of images for the rows without noise.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import weakshot
from weakshot.benchmarks.harness.measure import print_machine
from weakshot.benchmarks.harness.tables import print_table
from weakshot.benchmarks.quality import detection
from weakshot.benchmarks.quality.peers import Labelled, run_peers
from weakshot.benchmarks.quality.simtrans import BACKBONE, IMAGE_SIZE
from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.files import read_table, write_json
from weakshot.jobs.config import load_config
from weakshot.jobs.inputs.path_use import INPUT, NAME_OR_INPUT, OUTPUT
from weakshot.jobs.inputs.truth import for_sources, wrong_labels
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.versions import library_versions
from weakshot.jobs.run.plan import plan_run
from weakshot.jobs.run.run import open_run
from weakshot.jobs.stages.embed import embed

Figures = dict[str, float]


def measure(
    task: Annotated[
        Path, typer.Argument(help="Holds web/, test/, truth.csv, and maybe more."), INPUT
    ],
    backbone: Annotated[
        str, typer.Option(metavar="NAME_OR_PATH"), NAME_OR_INPUT
    ] = "resnet18.a1_in1k",
    image_size: Annotated[int, typer.Option(metavar="PX")] = 128,
    seeds: Annotated[int, typer.Option(metavar="N", min=1)] = 3,
    peers: Annotated[bool, typer.Option(help="Run cleanlab, the oracle and the probes.")] = True,
    store: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keeps the features."), OUTPUT
    ] = None,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Gets every figure."), OUTPUT
    ] = None,
) -> None:
    """Print the figures of `auto` and its peers on one task, as means over the seeds."""
    settings = {"backbone": backbone, "image_size": image_size}
    if peers and not find_spec("cleanlab"):
        raise UsageError("The peers need `pip install 'cleanlab[datalab]'`. Or add --no-peers.")
    truth, trials = wrong_labels(task), defaultdict(list)
    roles = {"web", "test"} | {role for role in ("clean", "base") if (task / role).is_dir()}
    with tempfile.TemporaryDirectory(prefix="weakshot-") as scratch:
        shared = settings | {"out": Path(scratch, "run"), "store": store or Path(scratch, "store")}
        folders = {role: task / role for role in roles}
        sets, sources = _features(shared | folders)
        wrong = for_sources(truth, sources)
        spotless = _saved(Path(scratch), sets | {"web": sets["web"].only(~wrong)})
        for seed in range(seeds):
            rows = dict(_ours(shared | {"seed": seed}, folders, spotless, truth))
            for name, figures in (rows | (run_peers(sets, wrong, seed) if peers else {})).items():
                trials[name].append(figures)
    print_machine()
    order = sorted(trials, key=lambda name: "no noise" in name)
    rows_of = ([name, *detection.cells(trials[name])] for name in order)
    print_table([f"{task.resolve().name}, mean of {seeds}", *detection.header()], rows_of)
    if json:
        write_json(json, 1, settings | {"versions": library_versions(), "trials": trials})


def _features(settings: dict[str, Any]) -> tuple[dict[str, Labelled], list[str]]:
    """By role, and the web images' sources."""
    display = Display()
    plan = plan_run(load_config(None, None, settings), display)
    with open_run(plan, display) as (context, splits, config):
        stores = {role: embed(context, splits, config, role) for role in splits}
    sets = {
        role: Labelled(store.file.read(range(len(store))), store.column("label").astype(str))
        for role, store in stores.items()
    }
    return sets, stores["web"].column("source").tolist()


def _saved(folder: Path, sets: dict[str, Labelled]) -> dict[str, Path]:
    for role, labelled in sets.items():
        np.savez(folder / f"{role}.npz", features=labelled.features, labels=labelled.labels)
    return {role: folder / f"{role}.npz" for role in sets}


def _ours(
    shared: dict[str, Any],
    folders: dict[str, Path],
    spotless: dict[str, Path],
    truth: dict[str, bool],
) -> Iterator[tuple[str, Figures]]:
    alone = {role: folders[role] for role in ("web", "test")}
    for name, sets in (("auto", folders), ("auto, web alone", alone), ("auto, no noise", spotless)):
        run = weakshot.run(
            settings=shared | sets | {"report.baselines": sets is not alone}, quiet=True
        )
        scores, baselines = read_table(run.out / "scores.parquet"), run.metrics.get("baselines", {})
        wrong = np.zeros(len(scores), bool)
        if sets is not spotless:
            wrong = for_sources(truth, scores["source"].to_pylist())
        yield name, {"top1": run.metrics["top1"]} | detection.of_scores(scores, wrong)
        if "plain" in baselines:
            yield name.replace("auto", "plain"), {"top1": baselines["plain"]}
        if sets is folders and "clean_only" in baselines:
            yield "clean only", {"top1": baselines["clean_only"]}


def write_features(source: str, file: Path) -> None:
    """Embed a source with the benchmarks' backbone, and save it as an .npz file."""
    with tempfile.TemporaryDirectory(prefix="weakshot-") as out:
        flags = {"web": source, "out": out, "backbone": BACKBONE, "image_size": IMAGE_SIZE}
        plan = plan_run(load_config(None, flags), display := Display())
        with open_run(plan, display) as (context, splits, config):
            store = embed(context, splits, config, "web")
        features = store.file.read_half(range(len(store)))
        np.savez(file, features=features, labels=store.column("label").astype(str))
