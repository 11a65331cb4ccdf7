"""A run's sources: found, opened and summarised before any long work."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from weakshot.core.errors import UsageError
from weakshot.data_pipes.samples import IDENTITY, Samples
from weakshot.data_pipes.sources.kinds import (
    SPLITS,
    Content,
    class_counts,
    group_specs,
    open_source,
)
from weakshot.data_pipes.sources.listing import Listing, printable
from weakshot.data_pipes.sources.npz import Archive
from weakshot.data_pipes.sources.shards import Shards
from weakshot.data_pipes.sources.spec import Spec, WrongLevel
from weakshot.data_pipes.storage.files import fingerprint
from weakshot.jobs.config import Config, command_line
from weakshot.jobs.inputs.class_names import match_names
from weakshot.jobs.output.display import Display

SHOWN_CLASSES = 40


@dataclass(frozen=True)
class Source:
    """One opened SRC. `name` is how tables and messages show it."""

    role: str
    name: str
    content: Content

    @cached_property
    def counts(self) -> Counter[str]:
        """The number of images of each class."""
        return class_counts(self.content)

    @cached_property
    def fingerprint(self) -> str:
        """Covers its content and, unlike that of a pack of it, any captions in a table."""
        entries = self.content.entries if isinstance(self.content, Listing) else []
        captions = [(entry.source, entry.caption) for entry in entries if entry.caption]
        return fingerprint(self.content.fingerprint, captions)

    @property
    def is_counted(self) -> bool:
        """Whether `counts` covers all of it. Of many shards, only some are read in advance."""
        return not isinstance(self.content, Shards) or self.content.previewed == self.content.tars


def find_sources(config: Config) -> list[Source]:
    """Open every source of the config, and check that all are images or all are features."""
    sources = []
    for role, specs in config.sources().items():
        for group in (groups := group_specs(specs)):
            try:
                content = open_source(group, alone=len(groups) == 1)
            except WrongLevel as error:
                better = command_line(_corrected(config, role, group, error.better))
                raise UsageError(f"--{role}: {error} Did you mean this?\n  {better}") from None
            except UsageError as error:
                raise UsageError(f"--{role}: {error}") from None
            where = group[0].location.parent if group[1:] else group[0]
            sources.append(Source(role, printable(str(where)), content))
    _check_features(config, sources)
    return sources


def _corrected(config: Config, role: str, wrong: list[Spec], parts: dict[str, Spec]) -> Config:
    """The config with the part that suits `role`, and other parts in the roles that are free."""
    suited = {SPLITS.get(name.lower(), role): str(part) for name, part in parts.items()}
    nearest = ("val", "test") if role in ("val", "test") else ("web",)
    chosen = next((suited[r] for r in (role, *nearest) if r in suited), next(iter(suited.values())))
    if role != "web":
        return replace(config, **{role: chosen})  # type: ignore[arg-type]
    free = {r: part for r, part in suited.items() if part != chosen and not getattr(config, r)}
    web = (*(str(spec) for spec in config.sources()["web"] if spec not in wrong), chosen)
    return replace(config, web=web, **free)  # type: ignore[arg-type]


def _check_features(config: Config, sources: list[Source]) -> None:
    archives = [source.content for source in sources if isinstance(source.content, Archive)]
    if not archives:
        return
    first = archives[0]
    for source in sources:
        if not isinstance(source.content, Archive):
            raise UsageError(
                f"{first.path} holds features, but --{source.role} {source.name} holds images. "
                "Give every source as features of one network, or every source as images."
            )
        if source.content.width != first.width:
            raise UsageError(
                f"The features in {source.name} are {source.content.width} wide, but those in "
                f"{first.path} are {first.width}. Make them all with one network."
            )
    if config.finetune:
        raise UsageError(f"--finetune needs images, and {first.path} holds features. Leave it out.")


def count_classes(sources: Sequence[Source]) -> tuple[dict[str, Counter[str]], list[str]]:
    """Return by role the image counts under the matched class names, and notes on those names."""
    renames, notes = match_names([(source.name, source.counts) for source in sources])
    counts: dict[str, Counter[str]] = {source.role: Counter() for source in sources}
    for source, changes in zip(sources, renames, strict=True):
        counts[source.role].update({changes.get(k, k): n for k, n in source.counts.items()})
    return counts, notes


def origins(joined: Samples, names: Sequence[str], counts: Sequence[int]) -> Samples:
    """Return the samples with an `input` column that names the source of each.

    `joined` is sources laid end to end, which have these `names` and these `counts` of rows.
    """
    values = pa.array(names, pa.large_string())
    inputs = pa.DictionaryArray.from_arrays(np.repeat(np.arange(len(names)), counts), values)
    return Samples(joined.table.select(IDENTITY).append_column("input", inputs))


def show_sources(sources: Sequence[Source], display: Display) -> None:
    """Print a row for each source, with its numbers of classes and images."""
    rows = []
    for source in sources:
        counts, name = source.counts.values() or [0], source.name
        if isinstance(shards := source.content, Shards):
            counted = "" if source.is_counted else f"{len(shards.previewed):,} of "
            name += f" (counted in {counted}{len(shards.tars):,} shards, by {shards.labels.origin})"
        spread = f"{min(counts):,} to {max(counts):,}"
        rows.append((source.role, f"{len(source.counts):,}", f"{sum(counts):,}", spread, name))
    display.table(("set", "classes", "images", "per class", "source"), rows)


def show_classes(counts: dict[str, Counter[str]], display: Display, *, every: bool) -> None:
    """Print each class's images in each set: `every` class, or only the largest and smallest."""
    totals = sum(counts.values(), Counter[str]())
    names, half = sorted(totals), SHOWN_CLASSES // 2
    if hidden := 0 if every else max(0, len(names) - SHOWN_CLASSES):
        names.sort(key=lambda name: -totals[name])
        names[half:-half] = []
    rows = [[name, *(f"{c[name]:,}" if c[name] else "" for c in counts.values())] for name in names]
    if hidden:
        rows.insert(half, [f"({hidden:,} more; --dry-run lists all)"])
    display.table(("class", *counts), rows)
