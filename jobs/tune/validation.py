"""What a search scores on. Each way turns a job into folds whose `val` set never trains."""

import io
import json
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from weakshot.core.errors import UsageError, some
from weakshot.core.rng import generator
from weakshot.core.scoring.auto.rows import deal
from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.sources.text import read_text
from weakshot.data_pipes.storage.locations import Location
from weakshot.jobs.config.schema import Config
from weakshot.jobs.inputs.class_names import class_named
from weakshot.jobs.pipeline.context import Job
from weakshot.jobs.run.comparisons import without_shots
from weakshot.jobs.stages.embed import embed_unprojected
from weakshot.jobs.stages.subsets import Part, assemble, keep_only

FOLDS = 3
FLIPS = OUTLIERS = 0.2
"""The shares of a validation class's planted pool."""
DESCRIPTIONS = {
    "val": "--val",
    "base": "validation classes taken from --base",
    "shots": "held-out clean shots",
}
_NEEDS = {"val": "val", "shots": "clean", "base": "base"}


def choose(asked: str | None, config: Config) -> str:
    given = config.sources()
    if asked and _NEEDS[asked] not in given:
        raise UsageError(f"--validate {asked} needs --{_NEEDS[asked]}.")
    order = ("val", "base", "shots") if config.method == "simtrans" else ("val", "shots", "base")
    for way in [asked] if asked else order:
        if _NEEDS[way] in given:
            return way
    raise UsageError(
        "A search needs validation data, and never uses --test. Give --val (clean images of the "
        "web classes), --clean (some are held out in turn) or --base (some of its classes stand in "
        "for the web's)."
    )


def read_classes(file: Location) -> list[str]:
    """A name a line, or the validation classes of Iscen et al.'s .json and .npy splits."""
    if not file.is_file():
        raise UsageError(f"--val-classes {file} is not a file.")
    if file.suffix not in (".json", ".npy"):
        return [name for line in read_text(file).splitlines() if (name := line.strip())]
    try:
        if file.suffix == ".npy":
            return [*map(str, np.load(io.BytesIO(file.read_bytes())).tolist())]
        return [*map(str, json.loads(file.read_bytes())["novel_classes_1"])]
    except (ValueError, KeyError, TypeError, EOFError) as error:
        raise UsageError(
            f"--val-classes {file} is not a low-shot split. Give a text file with a class a line."
        ) from error


def match_classes(names: Sequence[str], known: Collection[str]) -> list[str]:
    classes = sorted({class_named(name, known, "--val-classes") for name in names})
    if len(classes) < 2:
        raise UsageError("--val-classes must name at least two classes.")
    return classes


def folds_of(job: Job, way: str, classes: Sequence[str] | None) -> list[Job]:
    """The job must be settled. `classes` narrows it or, with `base`, are the validation classes."""
    job = replace(job, sets=dict(job.sets), groups=dict(job.groups))
    if way == "base":
        return [_on_base_classes(job, classes)]
    if classes is not None:
        _narrow(job, classes)
    return [job] if way == "val" else _on_held_out_shots(job)


def _narrow(job: Job, names: Sequence[str]) -> None:
    classes = match_classes(names, job.sets["web"].classes)
    for role in filter(job.sets.__contains__, ("web", "clean", "val")):
        if not (kept := job.sets[role].labels(classes) >= 0).any():
            raise UsageError(f"--{role} has no image of the validation classes, {some(classes)}.")
        keep_only(job, role, kept)
    ids = set(job.sets["web"].column("id").tolist()) if job.verified else set()
    job.verified = {k: v if v in classes else None for k, v in job.verified.items() if k in ids}


def _on_held_out_shots(job: Job) -> list[Job]:
    if not job.config.finetune:  # Then the folds share one embedding.
        job.sets["clean"] = embed_unprojected(job, "clean", job.backbone)
    clean = job.sets["clean"]
    groups, order = job.groups_of("clean", clean), np.argsort(clean.labels(clean.classes))
    if len(np.unique(groups)) < FOLDS:
        raise UsageError(
            f"Holding out clean shots takes at least {FOLDS}. Add some, or give --val."
        )
    numbers, folds = np.empty_like(order), []
    numbers[order] = deal(groups[order], FOLDS)
    for number in range(FOLDS):
        fold = without_shots(job, clean, numbers == number)
        fold.sets["val"] = clean
        keep_only(fold, "val", numbers == number)
        folds.append(fold)
    return folds


def _on_base_classes(job: Job, names: Sequence[str] | None) -> Job:
    """SimTrans's appendix, section 3: the first base classes play the novel ones."""
    base, web = job.sets["base"], job.sets["web"]
    searched = [name for name in base.classes if name in web.classes]
    novel = len(web.classes) - len(searched)
    count = max(2, novel * len(base.classes) // (novel + len(base.classes)), len(searched))
    classes = list(dict.fromkeys([*searched, *base.classes]))[:count]
    classes = classes if names is None else match_classes(names, base.classes)
    if len(base.classes) - len(classes) < 2:
        raise UsageError(
            f"--base has {len(base.classes)} classes: too few to validate on {len(classes)} and "
            "keep two. Add base classes, or give --val."
        )
    labels, rng = base.labels(classes), generator(job.config.seed, "validation")
    groups, roles = job.groups_of("base", base), np.full(len(base), "base", "U5")
    shots = len(job.sets["clean"]) // len(job.sets["clean"].classes) if "clean" in job.sets else 0
    for number, name in enumerate(classes):
        pictures = rng.permutation(np.unique(groups[labels == number]))
        if len(pictures) < 4:
            raise UsageError(f"The validation class {name!r} needs at least 4 images in --base.")
        cuts = np.cumsum([len(pictures) // 2, min(shots, len(pictures) // 4)])
        for role, own in zip(("val", "clean", "web"), np.split(pictures, cuts), strict=True):
            roles[(labels == number) & np.isin(groups, own)] = role
    held = groups[roles == "val"]
    roles[(roles != "val") & np.isin(groups, held)] = ""
    job.withheld = np.union1d(
        job.withheld, web.column("id")[np.isin(job.groups_of("web", web), held)]
    )
    planted = (roles == "web") & (base.labels(searched) < 0)
    parts = {"web": _pools(job, classes, planted, rng)}
    parts |= {
        role: [Part(base, roles == role)] for role in ("base", "val", "clean") if role in roles
    }
    job.sets = {role: assemble(job, role, own) for role, own in parts.items()}
    known = Samples(pa.concat_tables(job.groups[role].table for role in ("web", "base")))
    job.groups, job.verified = dict.fromkeys(job.sets, job.groups["base"]) | {"web": known}, {}
    return job


def _pools(
    job: Job, classes: list[str], planted: np.ndarray, rng: np.random.Generator
) -> list[Part]:
    """The classes' web images or, for lack of those, base images with flips and outliers."""
    base, web, names = job.sets["base"], job.sets["web"], np.array(classes, object)
    true = base.labels(classes)[planted]
    flipped = rng.random(len(true)) < FLIPS / (1 - OUTLIERS)
    given = (true + flipped * rng.integers(1, len(classes), len(true))) % len(classes)
    labels = web.labels(classes)
    foreign = rng.permutation(np.flatnonzero(labels < 0))
    foreign = foreign[: round(len(true) * OUTLIERS / (1 - OUTLIERS))]
    labels[foreign] = rng.choice(true, len(foreign))
    return [Part(base, planted, names[given]), Part(web, labels >= 0, names[labels[labels >= 0]])]
