"""Checking that a run's sets of images fit together."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from weakshot.core.errors import UsageError, some
from weakshot.data_pipes.samples import Samples
from weakshot.jobs.config.schema import Config
from weakshot.jobs.inputs.class_names import class_named
from weakshot.jobs.methods import METHODS

EVALUATION_ROLES = ("val", "test")
_MAX_LONE_SHARE, _MIN_LONE = 0.9, 100


def training_roles(config: Config, given: Collection[str]) -> list[str]:
    """The sets that the classifier trains on."""
    wanted = ("web", "clean", "base") if config.generalized else ("web", "clean")
    return [role for role in wanted if role in given]


def trained_classes(config: Config, sets: Mapping[str, Samples]) -> list[str]:
    return sorted({name for role in training_roles(config, sets) for name in sets[role].classes})


def with_catch_all(config: Config, classes: Collection[str]) -> Config:
    """Check `other` against the web classes, and spell it as they do."""
    if config.other is None:
        return config
    return replace(config, other=class_named(config.other, classes, "--other"))


def check_classes(config: Config, classes: Mapping[str, Collection[str]], noun: str = "") -> None:
    """Refuse sets that do not fit together. `noun` qualifies "image" once files have been read."""
    image = f"{noun} image".strip()
    for role, names in classes.items():
        if not names:
            raise UsageError(f"--{role} has no {image}.")
    trained = {name for role in training_roles(config, classes) for name in classes[role]}
    if len(trained) < 2:
        raise UsageError(
            f"--web has {image}s of one class only, {some(trained)}. A classifier needs at least "
            "two: give the folder that holds the class folders."
        )
    if "clean" in METHODS[config.method or "plain"].needs and set(classes["clean"]).isdisjoint(
        classes["web"]
    ):
        raise UsageError(
            f"--clean ({some(classes['clean'])}) and --web ({some(classes['web'])}) share no "
            "class. Name them alike; clean images of other classes go in --base."
        )
    if config.method == "simtrans" and len(classes["base"]) < 2:
        raise UsageError(
            f"--base has {image}s of one class only, {some(classes['base'])}. SimNet learns from "
            "similar and dissimilar pairs, so it needs at least two."
        )
    for role in filter(classes.__contains__, EVALUATION_ROLES):
        if unknown := set(classes[role]) - trained - set(classes.get("base", ())):
            raise UsageError(
                f"--{role} has classes with no {noun + ' ' if noun else ''}training image in any "
                f"source: {some(unknown)}. Add images of them to --web, or correct or remove "
                f"them in --{role}.{_numbering_hint(unknown, trained)}"
            )
        if trained.isdisjoint(classes[role]):
            raise UsageError(
                f"--{role} has base classes only, which the classifier does not learn. "
                "Add --generalized, or give images of the web classes."
            )


def check_base(config: Config, base: Samples | None) -> None:
    if (
        config.method == "simtrans"
        and base
        and (np.bincount(base.labels(base.classes)) > 1).sum() < 2
    ):
        raise UsageError(
            "--base needs at least two classes with two or more images each, or SimNet sees no "
            "similar pairs. Add base images."
        )


def check_labels(counts: Mapping[str, int]) -> None:
    """Refuse web labels that nearly all differ, as sentences and file names do."""
    lone = [name for name, count in counts.items() if count == 1]
    if len(lone) >= max(_MIN_LONE, _MAX_LONE_SHARE * sum(counts.values())):
        raise UsageError(
            f"Nearly every --web image has a label of its own, such as {some(lone, 2)}. Say which "
            "column or field holds the class, as in SRC#label=NAME."
        )


def _numbering_hint(*sets: Collection[str]) -> str:
    if len({all(map(str.isdecimal, names)) for names in sets}) == 1:
        return ""
    return " One source numbers its classes: name them with SRC#classes=FILE, a name a line."
