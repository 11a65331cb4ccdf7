"""`auto` beside cleanlab, zero-shot filtering and an oracle, all on the same features.

A task holds web/ and test/, maybe clean/ and base/, and truth.csv, whose columns are `path` (from
the task's folder), `given` and `true`. That file reaches only the oracle, the figures, and the
choice of images for the rows without noise.
"""

import tempfile
from collections import defaultdict
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import typer
from sklearn.preprocessing import normalize

from weakshot.benchmarks.harness import detection
from weakshot.benchmarks.harness.measure import print_machine
from weakshot.benchmarks.harness.probes import Labelled, run_peers
from weakshot.benchmarks.harness.tables import print_table
from weakshot.benchmarks.quality.simtrans import BACKBONE, IMAGE_SIZE
from weakshot.benchmarks.quality.variants import Task, stressed, usual
from weakshot.core.errors import UsageError
from weakshot.data_pipes.loader.features import FeatureStore
from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.files import write_json
from weakshot.jobs.config import load_config
from weakshot.jobs.inputs.class_texts import spoken
from weakshot.jobs.inputs.path_use import INPUT, NAME_OR_INPUT, OUTPUT
from weakshot.jobs.inputs.truth import for_sources, wrong_labels
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.versions import library_versions
from weakshot.jobs.pipeline import Splits
from weakshot.jobs.run.fit import fit
from weakshot.jobs.run.plan import plan_run
from weakshot.jobs.run.run import open_run
from weakshot.jobs.stages.copies import Copies, remove_copies
from weakshot.jobs.stages.embed import embed
from weakshot.jobs.stages.evaluate import evaluate_classifier
from weakshot.jobs.stages.words.text_model import locate_text_tower

Figures = dict[str, float]


def measure(
    task: Annotated[
        Path, typer.Argument(help="Holds web/, test/, truth.csv, and maybe more."), INPUT
    ],
    backbone: Annotated[str, typer.Option(metavar="NAME_OR_PATH"), NAME_OR_INPUT] = BACKBONE,
    image_size: Annotated[int, typer.Option(metavar="PX")] = IMAGE_SIZE,
    defaults: Annotated[
        bool, typer.Option("--defaults", help="Use a run's default models in place of those two.")
    ] = False,
    int8: Annotated[bool | None, typer.Option("--int8/--no-int8", help="engine.int8.")] = None,
    seeds: Annotated[int, typer.Option(metavar="N", min=1)] = 3,
    peers: Annotated[bool, typer.Option(help="Run cleanlab, the oracle and the probes.")] = True,
    stress: Annotated[
        bool, typer.Option("--stress", help="Add wrong names, wrong shots and few classes.")
    ] = False,
    also_truth: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A second truth.csv to measure by."), INPUT
    ] = None,
    store: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keeps the features."), OUTPUT
    ] = None,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Gets every figure."), OUTPUT
    ] = None,
) -> None:
    """Print the figures of `auto` and its peers on one task, as means over the seeds."""
    settings: dict[str, Any] = {} if defaults else {"backbone": backbone, "image_size": image_size}
    settings |= {} if int8 is None else {"engine.int8": int8}
    if peers and not find_spec("cleanlab"):
        raise UsageError("The peers need `pip install 'cleanlab[datalab]'`. Or add --no-peers.")
    truths = {"": wrong_labels(task)}
    truths |= {f", by {also_truth.name}": wrong_labels(task, also_truth)} if also_truth else {}
    roles = {"web", "test"} | {role for role in ("clean", "base") if (task / role).is_dir()}
    trials, flagged, display = defaultdict(list), defaultdict(list), Display()
    with tempfile.TemporaryDirectory(prefix="weakshot-") as scratch:
        places = {"out": Path(scratch, "run"), "store": store or Path(scratch, "store")}
        flags = settings | places | {role: task / role for role in roles}
        with open_run(plan := plan_run(load_config(None, flags), display), display) as opened:
            context, splits, config = opened
            splits, copies = remove_copies(context, splits, config)
            whole = Task(context, splits, config, plan)
            wrong = for_sources(truths[""], splits["web"].column("source").tolist())
            variants = usual(whole, wrong) | (stressed(whole) if stress else {})
            for seed in range(seeds):
                rows = _peers(whole, truths, seed) if peers else {}
                for name, (data, method) in variants.items():
                    top1, scores = _ours(whole, data, method, seed, copies)
                    rows[name] = {"top1": top1}
                    if scores is not None:
                        rows |= _by_each_truth(name, top1, scores, truths)
                        flagged[name].append(detection.flags(scores))
                for name, figures in rows.items():
                    trials[name].append(figures)
    for name, masks in flagged.items() if seeds > 1 else ():
        for figures, share in zip(trials[name], detection.agreements(masks), strict=True):
            figures["agreement"] = float(share)
    print_machine()
    rows_of = ([name, *detection.cells(trials[name])] for name in sorted(trials))
    print_table([f"{task.resolve().name}, mean of {seeds}", *detection.header()], rows_of)
    if json:
        write_json(json, 1, settings | {"versions": library_versions(), "trials": trials})


def _ours(
    task: Task, splits: Splits, method: str, seed: int, copies: Copies
) -> tuple[float, pa.Table | None]:
    """Fit one variant, and return its top-1 and, if the method gives verdicts, its scores."""
    context = task.context.silent()
    config, scoring, classifier = fit(
        context, splits, replace(task.config, method=method, seed=seed)
    )
    top1 = evaluate_classifier(context, splits, config, "test", classifier)["top1"]
    if "issue" not in scoring.scores.table.column_names:
        return top1, None
    judged = copies.overruled(scoring.scores)
    return top1, copies.everyone(judged) if len(judged) == len(task.splits["web"]) else judged.table


def _by_each_truth(
    name: str, top1: float, scores: pa.Table, truths: dict[str, dict[str, bool]]
) -> dict[str, Figures]:
    """The rows of one variant. Only those that have every web image are measured by all truths."""
    sources = scores["source"].to_pylist()
    return {
        name + by: {"top1": top1} | detection.of_scores(scores, for_sources(truth, sources))
        for by, truth in truths.items()
        if not by or len(sources) == len(truths[""])
    }


def _peers(task: Task, truths: dict[str, dict[str, bool]], seed: int) -> dict[str, Figures]:
    """The peers' rows. They get the images that train in a run: one of each copy, and no leaks."""
    context, splits, config, _ = task
    stores = {role: embed(context, splits, config, role) for role in splits if role != "base"}
    sets = {role: _labelled(store) for role, store in stores.items()}
    kept = ~stores["web"].among(splits.withheld)
    sets["web"], sources = sets["web"].only(kept), stores["web"].column("source")[kept].tolist()
    logits = _name_logits(task, stores["web"])[kept] if task.text_network else None
    return {
        name + by: figures
        for by, truth in truths.items()
        for name, figures in run_peers(sets, for_sources(truth, sources), seed, logits).items()
    }


def _labelled(store: FeatureStore) -> Labelled:
    return Labelled(store.file.read(range(len(store))), store.column("label").astype(str))


def _name_logits(task: Task, web: Samples) -> np.ndarray:
    """The text model's cosines [N, C] between all web images and the classes' names."""
    store = embed(task.context, task.splits, task.config, "web", task.text_network)
    names = [" ".join(spoken(name)) or name for name in web.classes]
    texts = locate_text_tower(task.config).embed(names, bfloat16=False)[0].numpy()
    return normalize(store.file[store.rows_of(web)].astype(np.float32)) @ texts.T


def write_features(source: str, file: Path) -> None:
    """Embed a source with the benchmarks' backbone, and save it as an .npz file."""
    with tempfile.TemporaryDirectory(prefix="weakshot-") as out:
        flags = {"web": source, "out": out, "backbone": BACKBONE, "image_size": IMAGE_SIZE}
        plan = plan_run(load_config(None, flags), display := Display())
        with open_run(plan, display) as (context, splits, config):
            store = embed(context, splits, config, "web")
        features = store.file.read_half(range(len(store)))
        np.savez(file, features=features, labels=store.column("label").astype(str))
