"""A run's sources: found, checked against each other, and summarised before any long work."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from weakshot.core.errors import UsageError
from weakshot.data_pipes.manifest import Manifest, is_pack, open_pack
from weakshot.data_pipes.npz import Archive, is_archive, open_archive
from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.sources import Listing, list_folder, printable
from weakshot.jobs.config import Config
from weakshot.jobs.display import Display
from weakshot.jobs.methods import METHODS

EVALUATION_ROLES = ("val", "test")


@dataclass(frozen=True)
class Source:
    role: str
    path: Path
    content: Listing | Manifest | Archive
    """Files still to be packed, the output of `weakshot pack`, or features."""

    def counts(self) -> Counter[str]:
        if isinstance(self.content, Listing):
            return Counter(entry.label for entry in self.content.entries)
        classes = self.content.classes
        return Counter(
            dict(zip(classes, np.bincount(self.content.labels(classes)).tolist(), strict=True))
        )


def find_sources(config: Config) -> list[Source]:
    sources = []
    for role, paths in config.sources().items():
        for path in paths:
            try:
                sources.append(Source(role, path, _open(path)))
            except UsageError as error:
                raise UsageError(f"--{role}: {error}") from None
    _check_features(config, sources)
    return sources


def _open(path: Path) -> Listing | Manifest | Archive:
    if is_archive(path):
        return open_archive(path)
    return open_pack(path) if is_pack(path) else list_folder(path)


def _check_features(config: Config, sources: list[Source]) -> None:
    archives = [source.content for source in sources if isinstance(source.content, Archive)]
    if not archives:
        return
    first = archives[0]
    for source in sources:
        if not isinstance(source.content, Archive):
            raise UsageError(
                f"{first.path} holds features, but --{source.role} {source.path} holds images. "
                "Give every source as features of one network, or every source as images."
            )
        if source.content.width != first.width:
            raise UsageError(
                f"The features in {source.path} are {source.content.width} wide, but those in "
                f"{first.path} are {first.width}. Make them all with one network."
            )
    if config.finetune:
        raise UsageError(f"--finetune needs images, and {first.path} holds features. Leave it out.")


def classes_by_role(sources: list[Source]) -> dict[str, set[str]]:
    classes: dict[str, set[str]] = {}
    for source in sources:
        classes.setdefault(source.role, set()).update(source.content.classes)
    return classes


def training_roles(config: Config, given: Collection[str]) -> list[str]:
    """The sets that the classifier trains on."""
    wanted = ("web", "clean", "base") if config.generalized else ("web", "clean")
    return [role for role in wanted if role in given]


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
                f"their folders in --{role}."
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


def origins(joined: Samples, paths: list[Path], counts: list[int]) -> Samples:
    """Which source each id comes from, for sources that lie end to end in `joined`."""
    names = pa.array([printable(str(path)) for path in paths], pa.large_string())
    inputs = pa.DictionaryArray.from_arrays(np.repeat(np.arange(len(paths)), counts), names)
    return Samples(pa.table({"id": joined.table["id"], "input": inputs}))


def show_sources(sources: list[Source], display: Display) -> None:
    rows = []
    for source in sources:
        counts = source.counts().values()
        spread = f"{min(counts):,} to {max(counts):,}"
        rows.append((source.role, f"{len(counts):,}", f"{sum(counts):,}", spread, source.path))
    display.table(("set", "classes", "images", "per class", "source"), rows)


def some(names: Collection[str], most: int = 5) -> str:
    shown = ", ".join(repr(name) for name in sorted(names)[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
