"""How a cell changes the data. Each trial draws anew, and smaller draws nest in larger ones."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

from weakshot.core.errors import UsageError, check_range
from weakshot.core.rng import generator
from weakshot.data_pipes.samples import Samples
from weakshot.jobs.inputs.class_names import spellings
from weakshot.jobs.inputs.noise import class_ranks, flipped, group_numbers
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.reproduce.datasets.layout import Known
from weakshot.jobs.stages.subsets import Part, assemble, hold_out_shots, keep_rows

OUTLIER, UNKNOWN = -1, -2
_COUNTS = ("base_classes", "base_images", "web_images", "shots", "test_base_classes")


@dataclass(frozen=True)
class Variation:
    """A cell's `data.*` settings. Numbers of images are per class, and None changes nothing."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    base_classes: int | None = None
    base_images: int | None = None
    web_images: int | None = None
    shots: int | None = None
    test_base_classes: int | None = None
    flips: float | None = None
    """In place of the web set's own noise: circular, within superclasses."""
    similarity_from: Literal["base", "web", "both"] = "base"

    def __post_init__(self) -> None:
        check_range(self, 1, np.inf, *_COUNTS)
        check_range(self, 0, 1, "flips")

    @property
    def needs(self) -> set[str]:
        """The roles that it draws from, besides the web and test sets."""
        wanted = {"base": self.base_classes or self.base_images, "clean": self.shots}
        return {role for role, count in wanted.items() if count}


def variation_of(values: dict[str, Any]) -> Variation:
    """Validate a cell's `data.*` settings, given without that prefix."""
    try:
        return TypeAdapter(Variation).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"data.{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def vary(context: RunContext, splits: Splits, data: Variation, known: Known, seed: int) -> Splits:
    """Return the splits with all of `data` applied but the shots. `seed` is the trial."""
    if data.flips is not None:
        noisy = _flipped_set(context, splits["web"], data.flips, known, seed)
        splits = splits.with_set("web", noisy)
    for role, count in (("base", data.base_classes), ("test", data.test_base_classes)):
        if count:
            splits = _keep_base_classes(context, splits, role, count, seed)
    for role, count in (("base", data.base_images), ("web", data.web_images)):
        if count:
            kept = _first(context, role, _ranks(splits, role, seed), count)
            splits = keep_rows(context, splits, role, kept)
    if data.similarity_from == "base":
        return splits
    web, base = splits["web"], splits["base"]
    parts = [Part(web, ~web.among(splits.withheld)), Part(base, np.ones(len(base), bool))]
    parts = parts if data.similarity_from == "both" else parts[:1]
    return splits.with_set("base", assemble(context, "base", parts))


def draw_shots(
    context: RunContext,
    splits: Splits,
    count: int | None,
    known: Known,
    seed: int,
    *,
    hold_out: bool,
) -> Splits:
    """Keep `count` clean images a class: the benchmark's own for trial `seed`, or random ones.

    With `hold_out`, the other clean images, at least half of them, become the test set.
    """
    clean = splits["clean"]
    if known.shots:
        ranks = np.array([known.shots[seed].get(name, np.inf) for name in clean.column("source")])
    else:
        ranks = _ranks(splits, "clean", seed)
    kept = _first(context, "clean", ranks, count) if count else np.ones(len(clean), bool)
    if not hold_out:
        return keep_rows(context, splits, "clean", kept)
    labels = clean.labels(clean.classes)
    kept &= ranks < np.maximum(1, np.bincount(labels) // 2)[labels]
    splits = hold_out_shots(context, splits, ~kept).with_set("test", clean)
    return keep_rows(context, splits, "test", ~kept)


def true_numbers(context: RunContext, web: Samples, known: Known) -> np.ndarray:
    """Return each web image's true class [N] as an index into `web.classes`, OUTLIER or UNKNOWN."""
    assert known.truth is not None
    names = [known.truth.get(f"web/{source}") for source in web.column("source")]
    if None in names:
        context.note(
            f"truth.csv lacks {names.count(None):,} web images. AUROC and flips leave them out."
        )
    found = {name: spellings(name, web.classes) for name in {*names} if name}
    numbers: dict[str | None, int] = {
        name: web.classes.index(matches[0]) for name, matches in found.items() if matches
    }
    return np.array([numbers.get(name, UNKNOWN if name is None else OUTLIER) for name in names])


def _ranks(splits: Splits, role: str, seed: int) -> np.ndarray:
    samples = splits[role]
    # By id, so that images and their features, which lie in another order, give the same draw.
    positions = samples.column("id").argsort().argsort()
    draws = generator(seed, f"draw {role}").random(len(samples))[positions]
    return class_ranks(samples.labels(samples.classes), draws)


def _first(context: RunContext, role: str, ranks: np.ndarray, count: int) -> np.ndarray:
    if ranks[np.isfinite(ranks)].max() < count - 1:
        context.note(f"No {role} class has {count:,} images, so all are used.")
    return ranks < count


def _keep_base_classes(
    context: RunContext, splits: Splits, role: str, count: int, seed: int
) -> Splits:
    samples, novel = splits[role], splits["web"].classes
    base = [name for name in samples.classes if name not in novel]
    if 0 < len(base) < count:
        context.note(f"There are fewer than {count:,} base classes, so all are used.")
    dropped = generator(seed, "base classes").permutation(base)[count:]
    return keep_rows(context, splits, role, samples.labels(dropped.tolist()) < 0)


def _flipped_set(
    context: RunContext, web: Samples, share: float, known: Known, seed: int
) -> Samples:
    true, classes = true_numbers(context, web, known), np.array(web.classes, object)
    if len(np.unique(true[true >= 0])) < len(classes):
        raise UsageError("Flips need truth.csv to give every class some web images.")
    order = np.argsort(web.column("id"))
    order, given = order[true[order] >= 0], true.copy()
    groups, rng = group_numbers(web.classes, known.groups), generator(seed, "flips")
    given[order] = flipped(true[order], groups, share, rng, circular=True)
    if known.groups is None:
        context.note("The task has no groups.csv, so labels flip in one circle of all its classes.")
    return assemble(context, "web", [Part(web, true >= 0, classes[given[true >= 0]])])
