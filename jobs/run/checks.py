"""Checking that a run's sets of images fit together."""

from collections import Counter
from collections.abc import Collection, Mapping

from weakshot.core.errors import UsageError, some
from weakshot.jobs.config.schema import Config
from weakshot.jobs.inputs.class_names import class_named
from weakshot.jobs.methods import method_named
from weakshot.jobs.pipeline.splits import EVALUATION_ROLES, training_roles

_MAX_LONE_SHARE, _MIN_LONE = 0.9, 100


def check_classes(config: Config, classes: Mapping[str, Counter[str]], noun: str = "") -> None:
    """Refuse sets that do not fit together or do not suit the method.

    `classes` has each set's images by class. `noun` qualifies "image" once files have been read.
    """
    image, method = f"{noun} image".strip(), method_named(config.method)
    for role, names in classes.items():
        if not names:
            raise UsageError(f"--{role} has no {image}.")
    trained = {name for role in training_roles(config, classes) for name in classes[role]}
    if len(trained) < 2:
        raise UsageError(
            f"--web has {image}s of one class only, {some(trained)}. A classifier needs at least "
            "two: give the folder that holds the class folders."
        )
    if "clean" in method.needs and set(classes["clean"]).isdisjoint(classes["web"]):
        raise UsageError(
            f"--clean ({some(classes['clean'])}) and --web ({some(classes['web'])}) share no "
            "class. Name them alike; clean images of other classes go in --base."
        )
    method.check(classes)
    if config.other is not None:
        class_named(config.other, classes["web"], "--other")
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
