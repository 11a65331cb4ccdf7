"""The simulate command: a task with known noise, made from a clean set."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from weakshot.core.errors import UsageError, some
from weakshot.core.progress import Event
from weakshot.core.rng import generator
from weakshot.data_pipes.images.normalise import Jpeg
from weakshot.data_pipes.packing.loading import load_source
from weakshot.data_pipes.packing.pack import ImageFormat
from weakshot.data_pipes.samples import Skipped
from weakshot.data_pipes.sources.kinds import Content, class_counts, open_source
from weakshot.data_pipes.sources.npz import Archive
from weakshot.data_pipes.sources.spec import Spec
from weakshot.data_pipes.storage.files import replacing
from weakshot.data_pipes.storage.locations import Location, children
from weakshot.jobs.inputs.noise import class_ranks, flipped, group_numbers
from weakshot.jobs.inputs.truth import GROUPS, TRUTH, read_groups
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.new_folder import fresh_path, staged, write_file
from weakshot.jobs.output.tables import write_csv
from weakshot.jobs.output.targets import check_target

_FULL_SIZE = ImageFormat(0, 95)


@dataclass(frozen=True)
class Noise:
    """The options of `weakshot simulate`, which say how the task is made."""

    flips: float
    outliers: float
    """Both are shares of the web images."""
    circular: bool
    novel: int | None
    shots: int
    test_share: float
    seed: int

    def __post_init__(self) -> None:
        if not (min(self.flips, self.outliers) >= 0 and self.flips + self.outliers < 1):
            raise UsageError("--flips and --outliers are shares, such as 0.2, with a sum below 1.")
        if not 0 < self.test_share < 1:
            raise UsageError(f"--test-share must lie between 0 and 1, not {self.test_share}.")


class Task(NamedTuple):
    """What becomes of each of the clean set's N rows."""

    roles: np.ndarray
    """[N]: the set that each row goes to, or "" if it is not used."""
    given: np.ndarray
    """[N]: the number of the class that each row is filed under."""
    is_outlier: np.ndarray


def simulate(
    source: list[Spec], groups_file: Location | None, noise: Noise, out: Location, display: Display
) -> str:
    """Split a clean source into a task's sets in `out`, with planted noise. Return a summary."""
    check_target("--out", out, [spec.location for spec in source])
    if out.is_dir() and children(out):
        raise UsageError(
            f"--out {out} is not empty, and nothing is overwritten. Choose a new name."
        )
    content, groups = open_source(source), read_groups(groups_file) if groups_file else None
    group_numbers(sorted(class_counts(content)), groups)  # Refuse before any image is read.
    with tempfile.TemporaryDirectory(prefix="weakshot-") as scratch, staged(out) as folder:
        sources, labels, skipped = _read(content, Path(scratch), display)
        classes, true = np.unique(labels, return_inverse=True)
        numbers = group_numbers(classes.tolist(), groups)
        task = plant(true, classes.tolist(), numbers, noise)
        # A random order and new names, so that nothing but the truth tells what an image is.
        order = generator(noise.seed, "order").permutation(len(true))
        if isinstance(content, Archive):
            names, paths = classes.tolist(), _write_features(folder, content, task, classes, order)
        else:
            taken: set[str] = set()
            names = [fresh_path("", name, "", taken) for name in classes.tolist()]
            paths = _write_images(folder, Path(scratch), task, names, order)
        truth = (
            (
                path,
                names[task.given[row]],
                "" if task.is_outlier[row] else names[true[row]],
                sources[row],
            )
            for row, path in paths.items()
        )
        write_csv(folder / "truth.csv", (*TRUTH, "origin"), truth)
        write_csv(folder / "skipped.csv", Skipped._fields, skipped)
        if groups:
            write_csv(folder / "groups.csv", GROUPS, zip(names, numbers.tolist(), strict=True))
    return f"{_summary(task, true, len(skipped))}: {out}"


def plant(true: np.ndarray, classes: Sequence[str], groups: np.ndarray, noise: Noise) -> Task:
    """Give each row a role and a label. Outliers come from classes that are neither novel nor base.

    `true` [N] indexes `classes`, and `groups` [C] numbers the superclasses that flips stay within.
    """
    rng, sizes = generator(noise.seed, "simulate"), np.bincount(true)
    novel, others = _split_classes(groups, noise.novel, rng)
    ranks = class_ranks(true, rng.random(len(true)))
    tested = np.maximum(1, np.rint(noise.test_share * sizes)).astype(np.int64)
    if small := [classes[n] for n in novel if sizes[n] <= tested[n] + noise.shots]:
        raise UsageError(
            f"The test images and {noise.shots} shots leave no web image of {some(small)}. Lower "
            "--shots or --test-share."
        )
    stops = [~np.isin(true, novel), ranks < tested[true], ranks < tested[true] + noise.shots]
    roles, given = np.select(stops, ["base", "test", "clean"], "web"), true.copy()
    web, share = roles == "web", noise.flips / (1 - noise.outliers)
    local = np.searchsorted(novel, true[web])
    given[web] = novel[flipped(local, groups[novel], share, rng, circular=noise.circular)]
    wanted = round(web.sum() * noise.outliers / (1 - noise.outliers))
    if wanted > sizes[others].sum():
        raise UsageError(
            f"That takes {wanted:,} outliers, and the other classes have {sizes[others].sum():,} "
            "images. Lower --outliers or --novel."
        )
    enough = np.searchsorted(np.cumsum(sizes[others]), wanted) + 1
    foreign = np.isin(true, others[: max(enough, len(others) // 2) if wanted else 0])
    outliers = rng.permutation(np.flatnonzero(foreign))[:wanted]
    roles[foreign] = ""
    roles[outliers], given[outliers] = "web", np.resize(rng.permutation(true[web]), wanted)
    return Task(roles, given, foreign)


def _split_classes(
    groups: np.ndarray, wanted: int | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The novel classes, sorted, and the others, shuffled. Several groups are never divided."""
    count = wanted or max(2, len(groups) // 4)
    if count > len(groups):
        raise UsageError(f"The source has {len(groups)} classes, too few for {count} novel ones.")
    order = rng.permutation(len(groups))
    if groups.any():
        positions = rng.permutation(groups.max() + 1)[groups]
        order = order[np.argsort(positions[order], kind="stable")]
        count = int((positions <= positions[order[count - 1]]).sum())
    return np.sort(order[:count]), rng.permutation(order[count:])


def _read(
    content: Content, scratch: Path, display: Display
) -> tuple[list[str], list[str], list[Skipped]]:
    """Each usable row's source and label. Images are left in `scratch`, by row."""
    if isinstance(content, Archive):
        return content.column("source").tolist(), content.column("label").tolist(), []
    total, skipped, images = load_source(content, _FULL_SIZE)
    sources, labels = list[str](), list[str]()
    with display.bar("read", total) as report:
        for source, label, image in images:
            if isinstance(image, Jpeg):
                (scratch / str(len(sources))).write_bytes(image.data)
                sources.append(source)
                labels.append(label)
            else:
                skipped.append(Skipped(source, str(image)))
            report(Event(1))
    if not sources:
        raise UsageError(f"The source has no readable image ({': '.join(skipped[0])}).")
    return sources, labels, skipped


def _write_images(
    folder: Location, scratch: Path, task: Task, names: list[str], order: np.ndarray
) -> dict[int, str]:
    """Returns the web rows' paths."""
    paths = {}
    for number, row in enumerate(order[task.roles[order] != ""].tolist()):
        path = f"{task.roles[row]}/{names[task.given[row]]}/{number:07d}.jpg"
        (folder / str(task.roles[row])).mkdir(exist_ok=True)
        write_file(folder / path, (scratch / str(row)).read_bytes())
        if task.roles[row] == "web":
            paths[row] = path
    return paths


def _write_features(
    folder: Location, archive: Archive, task: Task, classes: np.ndarray, order: np.ndarray
) -> dict[int, str]:
    features = np.concatenate([*archive.chunks()])
    rows = {role: order[task.roles[order] == role] for role in {*task.roles.tolist()} - {""}}
    for role, role_rows in rows.items():
        with replacing(folder / f"{role}.npz") as scratch, scratch.open("wb") as file:
            np.savez(file, features=features[role_rows], labels=classes[task.given[role_rows]])
    return {row: f"web/{number}" for number, row in enumerate(rows["web"].tolist())}


def _summary(task: Task, true: np.ndarray, skipped: int) -> str:
    web = task.roles == "web"
    flips = (task.given != true) & ~task.is_outlier
    counts = [f"{(task.roles == role).sum():,} {role}" for role in ("clean", "test", "base")]
    return (
        f"{web.sum():,} web images of {len(np.unique(task.given[web])):,} classes, with "
        f"{flips[web].mean():.1%} flips and {task.is_outlier[web].mean():.1%} outliers; "
        f"{', '.join(counts)}, {(task.roles == '').sum():,} unused and {skipped:,} skipped"
    )
