"""The inputs that `bench quality` gives `auto`: a task as it is, with less, and with faults."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from weakshot.core.rng import generator
from weakshot.data_pipes.storage.store import Artifact
from weakshot.jobs.config import Config
from weakshot.jobs.inputs.class_texts import ClassText, spoken
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.run.plan import Plan
from weakshot.jobs.run.run import with_words
from weakshot.jobs.stages.embed import embed
from weakshot.jobs.stages.subsets import Part, assemble, keep_rows
from weakshot.jobs.stages.words.sampling import even_sample
from weakshot.jobs.stages.words.text_model import store_image_tower

Variants = dict[str, tuple[Splits, str]]
"""From a row's title to its data and its method."""
FEW_CLASSES = (2, 5, 10)
SMALL_CLASSES, SMALL_CLASS = 4, 30
"""A first try, on which chance decides most."""
WRONG_SHOTS = 0.2


class Task(NamedTuple):
    """An open run, whose copies have been removed."""

    context: RunContext
    splits: Splits
    config: Config
    plan: Plan

    @property
    def text_network(self) -> Artifact | None:
        return store_image_tower(self.context, self.config) if self.plan.reads_names else None

    def named(self, splits: Splits, texts: dict[str, ClassText] | None = None) -> Splits:
        """Add what the names say, as a run does. `texts` stands for --classes."""
        plan = replace(self.plan, class_texts=texts or {})
        return with_words(self.context, splits, self.config, plan)


def usual(task: Task, wrong: np.ndarray) -> Variants:
    """The task whole, without its clean data, and without its `wrong` web images."""
    whole, right = (
        task.named(task.splits),
        task.named(keep_rows(task.context, task.splits, "web", ~wrong)),
    )
    variants = {
        "auto": (whole, "auto"),
        "auto, web alone": (whole.only(("web", "test")), "auto"),
        "auto, no noise": (right, "auto"),
        "auto, no noise, web alone": (right.only(("web", "test")), "auto"),
        "plain": (whole, "plain"),
        "plain, no noise": (right, "plain"),
    }
    if "clean" in whole:
        shots = embed(task.context, whole, task.config, "clean")
        variants["clean only"] = (
            replace(whole, sets={"web": shots, "test": whole["test"]}),
            "plain",
        )
    if whole.views:
        variants["auto, web alone, no text model"] = (task.splits.only(("web", "test")), "auto")
    return variants


def stressed(task: Task) -> Variants:
    """The task with a fifth of its shots mislabeled, with wrong names, and with few classes."""
    splits, classes = task.splits, task.splits["web"].classes
    alone, variants = splits.only(("web", "test")), {}
    if "clean" in splits:
        clean, rng = embed(task.context, splits, task.config, "clean"), generator(0, "shots")
        labels = clean.labels(classes)
        moved = rng.permutation(len(clean))[: round(WRONG_SHOTS * len(clean))]
        labels[moved] += rng.integers(1, len(classes), len(moved))
        part = Part(clean, np.ones(len(clean), bool), np.array(classes)[labels % len(classes)])
        spoilt = splits.with_set("clean", assemble(task.context, "clean", [part]))
        # The shots get no views, as those that were stored belong to their true labels.
        variants["auto, wrong shots"] = (replace(spoilt, views=task.named(alone).views), "auto")
    if task.text_network:
        others = map(ClassText, map(spoken, classes[1:] + classes[:1]))
        shuffled = task.named(alone, dict(zip(classes, others, strict=True)))
        variants["auto, web alone, shuffled names"] = (shuffled, "auto")
    for count in filter(len(classes).__gt__, FEW_CLASSES):
        few = _of_classes(task, alone, classes[:count])
        variants[f"auto, web alone, {count} classes"] = (task.named(few), "auto")
    few = _of_classes(task, alone, classes[:SMALL_CLASSES])
    few = keep_rows(task.context, few, "web", even_sample(few["web"], SMALL_CLASSES * SMALL_CLASS))
    title = f"auto, web alone, {SMALL_CLASSES} classes of {SMALL_CLASS}"
    return variants | {title: (task.named(few), "auto")}


def _of_classes(task: Task, splits: Splits, classes: list[str]) -> Splits:
    for role in splits:
        splits = keep_rows(task.context, splits, role, splits[role].labels(classes) >= 0)
    return splits
