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
from weakshot.jobs.pipeline.context import Job
from weakshot.jobs.reproduce.datasets.layout import Known
from weakshot.jobs.run.comparisons import without_shots
from weakshot.jobs.stages.subsets import Part, assemble, keep_only

OUTLIER, UNKNOWN = -1, -2
_COUNTS = ("base_classes", "base_images", "web_images", "shots", "test_base_classes")


@dataclass(frozen=True)
class Variation:
    """Images are counted a class. None leaves the data as it is."""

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
        wanted = {"base": self.base_classes or self.base_images, "clean": self.shots}
        return {role for role, count in wanted.items() if count}


def variation_of(values: dict[str, Any]) -> Variation:
    try:
        return TypeAdapter(Variation).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"data.{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def vary(job: Job, data: Variation, known: Known) -> None:
    """All but the shots."""
    if data.flips is not None:
        _flip(job, data.flips, known)
    for role, count in (("base", data.base_classes), ("test", data.test_base_classes)):
        if count:
            _keep_base_classes(job, role, count)
    for role, count in (("base", data.base_images), ("web", data.web_images)):
        if count:
            keep_only(job, role, _first(job, role, _ranks(job, role), count))
    if data.similarity_from != "base":
        web, base = job.sets["web"], job.sets["base"]
        parts = [Part(web, ~web.among(job.withheld)), Part(base, np.ones(len(base), bool))]
        job.sets["base"] = assemble(job, "base", parts[: 1 + (data.similarity_from == "both")])


def draw_shots(job: Job, count: int | None, known: Known, *, hold_out: bool) -> None:
    """With `hold_out`, the other clean images, at least half of them, become the test set."""
    clean = job.sets["clean"]
    if known.shots:
        order = known.shots[job.config.seed]
        ranks = np.array([order.get(source, np.inf) for source in clean.column("source")])
    else:
        ranks = _ranks(job, "clean")
    kept = _first(job, "clean", ranks, count) if count else np.ones(len(clean), bool)
    if hold_out:
        labels = clean.labels(clean.classes)
        kept &= ranks < np.maximum(1, np.bincount(labels) // 2)[labels]
        job.withheld, job.sets["test"] = without_shots(job, clean, ~kept).withheld, clean
        keep_only(job, "test", ~kept)
    keep_only(job, "clean", kept)


def true_numbers(job: Job, web: Samples, known: Known) -> np.ndarray:
    """Each web image's true class among the web's, OUTLIER or UNKNOWN."""
    assert known.truth is not None
    names = [known.truth.get(f"web/{source}") for source in web.column("source")]
    if None in names:
        job.note(
            f"truth.csv lacks {names.count(None):,} web images. AUROC and flips leave them out."
        )
    found = {name: spellings(name, web.classes) for name in {*names} if name}
    numbers: dict[str | None, int] = {
        name: web.classes.index(own[0]) for name, own in found.items() if own
    }
    return np.array([numbers.get(name, UNKNOWN if name is None else OUTLIER) for name in names])


def _ranks(job: Job, role: str) -> np.ndarray:
    samples = job.sets[role]
    # By id, so that images and their features, which lie in another order, give the same draw.
    positions = samples.column("id").argsort().argsort()
    draws = generator(job.config.seed, f"draw {role}").random(len(samples))[positions]
    return class_ranks(samples.labels(samples.classes), draws)


def _first(job: Job, role: str, ranks: np.ndarray, count: int) -> np.ndarray:
    if ranks[np.isfinite(ranks)].max() < count - 1:
        job.note(f"No {role} class has {count:,} images, so all are used.")
    return ranks < count


def _keep_base_classes(job: Job, role: str, count: int) -> None:
    samples, novel = job.sets[role], job.sets["web"].classes
    base = [name for name in samples.classes if name not in novel]
    if 0 < len(base) < count:
        job.note(f"There are fewer than {count:,} base classes, so all are used.")
    dropped = generator(job.config.seed, "base classes").permutation(base)[count:]
    keep_only(job, role, samples.labels(dropped.tolist()) < 0)


def _flip(job: Job, share: float, known: Known) -> None:
    web = job.sets["web"]
    true, classes = true_numbers(job, web, known), np.array(web.classes, object)
    if len(np.unique(true[true >= 0])) < len(classes):
        raise UsageError("Flips need truth.csv to give every class some web images.")
    order = np.argsort(web.column("id"))
    order, given = order[true[order] >= 0], true.copy()
    groups, rng = group_numbers(web.classes, known.groups), generator(job.config.seed, "flips")
    given[order] = flipped(true[order], groups, share, rng, circular=True)
    if known.groups is None:
        job.note("The task has no groups.csv, so labels flip in one circle of all its classes.")
    job.sets["web"] = assemble(job, "web", [Part(web, true >= 0, classes[given[true >= 0]])])
