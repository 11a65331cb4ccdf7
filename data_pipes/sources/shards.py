"""Other tools' WebDataset shards as a source: which tars it has, and where their labels are."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from weakshot.core.errors import UsageError, some
from weakshot.data_pipes.samples import Skipped
from weakshot.data_pipes.sources.listing import class_name, printable
from weakshot.data_pipes.sources.rows import is_image_name
from weakshot.data_pipes.sources.spec import Spec, WrongLevel, named
from weakshot.data_pipes.sources.tars import DamagedTar, Sample, is_tar, is_text, read_samples
from weakshot.data_pipes.sources.zips import is_zip
from weakshot.data_pipes.storage.files import fingerprint, read_table
from weakshot.data_pipes.storage.locations import Location, children, stat
from weakshot.data_pipes.storage.remote import CONNECTIONS, Stat

PREVIEW_BYTES = 1 << 30
"""How much is read to count the classes before the long work."""
MAX_SHARDS = 1_000_000  # So that a mistyped {0..N} pattern is refused, and never expanded.
_FIELDS = ("label", "class", "class_name", "category", "cls")
_SPLIT = re.compile(r"(?i)(?<![a-z])(train(?:ing)?|val(?:id|idation)?|test)(?![a-z])")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
PROBED_SAMPLES = 64


class Tar(NamedTuple):
    """One shard of a source. Its samples' sources start with its `name`."""

    name: str
    file: Location
    stat: Stat


@dataclass(frozen=True)
class Labels:
    """Where the samples of a set of shards keep their labels."""

    origin: str | None
    """`cls`, `caption`, `folder`, `shard`, or a JSON field. None reads no labels."""
    names: dict[str, str] = field(default_factory=dict)
    """From class numbers to names, as `Spec.class_names` gives them."""

    def of(self, sample: Sample, tar: Tar) -> str:
        """Return the sample's label, or "" if it has none."""
        if self.origin is None:
            return ""
        value: object = sample.texts.get("txt" if self.origin == "caption" else self.origin)
        if self.origin == "folder":
            value = posixpath.basename(posixpath.dirname(sample.key))
        elif self.origin == "shard":
            value = re.sub(r"(?i)\.(tar|tgz|tar\.gz)$", "", tar.name)
        elif value is None or self.origin == "json":
            value = sample.fields().get(self.origin)
        label = str(value).strip() if isinstance(value, str | bool) else ""
        return class_name(named(label, self.names).encode(errors="replace").decode())

    def problem(self, sample: Sample, label: str) -> str:
        """Return why the sample must be skipped, or "" if it can be used."""
        if sample.image is None:
            return "no image"
        if sample.spare:
            return "a second image of its sample"
        return "" if label or self.origin is None else f"no label in `{self.origin}`"


@dataclass(frozen=True)
class Shards:
    """A source of WebDataset tars. `missing` holds absent shards, and stray files among them."""

    tars: list[Tar]
    labels: Labels
    missing: list[Skipped]

    @property
    def fingerprint(self) -> str:
        tars = [(str(tar.file), tar.stat) for tar in self.tars]
        return fingerprint(tars, self.labels, self.missing)

    @cached_property
    def previewed(self) -> list[Tar]:
        """The tars that `counts` reads: all of a small set, or an even sample of a large one."""
        total = sum(tar.stat.size for tar in self.tars)
        return self.tars[:: max(1, -(-total // PREVIEW_BYTES))]

    @cached_property
    def counts(self) -> Counter[str]:
        """The number of usable samples of each class, in the `previewed` tars only."""

        def count(tar: Tar) -> Counter[str]:
            found = ((sample, self.labels.of(sample, tar)) for sample in _whole_samples(tar))
            return Counter(label for s, label in found if not self.labels.problem(s, label))

        with ThreadPoolExecutor(CONNECTIONS // 4) as pool:
            return sum(pool.map(count, self.previewed), Counter())

    @property
    def size(self) -> int:
        """About how many images there are."""
        seen = sum(tar.stat.size for tar in self.previewed)
        return self.counts.total() * sum(tar.stat.size for tar in self.tars) // max(1, seen)


def is_pattern(location: Location) -> bool:
    """Whether the name stands for several tars, by wildcards or by braces such as {00..99}."""
    return is_tar(location.name.rstrip("}")) and bool(re.search(r"[*?{]", location.name))


def holds_shards(folder: Location) -> bool:
    """Whether its tars outnumber its folders and images, so that a backup there does not count."""
    names = children(folder)
    return sum(_is_shard(name) and not names[name] for name in names) > len(_strays(names))


def _strays(names: dict[str, bool]) -> list[str]:
    """Those of a folder's children that are no shards, and yet may be or hold images."""
    shown = sorted(name for name in names if name[0] not in "._")
    return [name for name in shown if names[name] or is_image_name(name) or is_zip(name)]


def open_shards(specs: Sequence[Spec], *, labelled: bool = True) -> Shards:
    """Find a source's tars, and decide from their first samples where the labels are.

    Each spec is a tar, a pattern or a folder of tars. The first one's options apply to all.
    """
    spec = specs[0]
    spec.allow(("label", "split", "classes"), "WebDataset shards")
    files = _of_split(spec, [file for s in specs for file in _expand(s.location)], labelled)

    def described(file: Location) -> Tar | Skipped:
        try:
            return Tar(printable(file.name), file, stat(file))
        except FileNotFoundError:  # img2dataset's numbers may have gaps.
            return Skipped(printable(file.name), "no such shard")

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        found = list(pool.map(described, files))
    tars = [tar for tar in found if isinstance(tar, Tar)]
    if not tars:
        raise UsageError(f"No shard matches {spec.location}.")
    origin = _label_origin(spec, tars, labelled)
    missing = [row for row in found if isinstance(row, Skipped)]
    if not is_pattern(spec.location) and not spec.location.is_file():
        strays = _strays(children(spec.location))
        missing += [Skipped(printable(name), "not a shard, but among shards") for name in strays]
    return Shards(tars, Labels(origin, spec.class_names()), missing)


def failed_downloads(tar: Tar) -> list[Skipped]:
    """Return the samples that img2dataset failed to download for this tar.

    It records them only in a Parquet file beside the tar. Without that file, the list is empty.
    """
    beside = tar.file.parent / f"{tar.file.name.removesuffix('.tar')}.parquet"
    try:
        rows = read_table(beside, ["key", "status", "error_message"]).to_pylist()
        return [
            Skipped(f"{tar.name}/{row['key']}", f"{row['status']}: {row['error_message']}")
            for row in rows
            if row["status"] != "success"
        ]
    except (FileNotFoundError, KeyError, pa.ArrowInvalid):  # Another tool's, or interrupted.
        return []


def _expand(location: Location) -> list[Location]:
    if not is_pattern(location):
        if location.is_file():
            return [location]
        return [location / name for name in sorted(children(location)) if _is_shard(name)]
    from braceexpand import braceexpand

    if any(abs(int(a) - int(b)) >= MAX_SHARDS for a, b in _RANGE.findall(location.name)):
        raise UsageError(f"{location} names more than {MAX_SHARDS:,} shards.")
    folder, names = location.parent, list(islice(braceexpand(location.name), MAX_SHARDS))
    if re.search(r"[*?]", location.name):
        present = sorted(filter(_is_shard, children(folder))) if folder.is_dir() else []
        names = [name for name in present if any(fnmatchcase(name, p) for p in names)]
    return [folder / name for name in names]


def _is_shard(name: str) -> bool:
    return is_tar(name) and not name.startswith(".")


def _of_split(spec: Spec, files: list[Location], labelled: bool) -> list[Location]:
    """timm and Hugging Face keep all splits in one folder, and tell them apart by name."""
    splits: dict[str, list[Location]] = {}
    for file in files:
        splits.setdefault(["", *_SPLIT.findall(file.name)][-1].lower(), []).append(file)
    parts = {name: spec.with_option("split", name) for name in splits if name}
    if "split" in spec.options:
        if (chosen := spec.options["split"].lower()) not in parts:
            raise UsageError(f"No shard of {spec.location} is named for the split {chosen!r}.")
        return splits[chosen]
    if len(parts) > 1 and labelled:
        raise WrongLevel(f"{spec.location} holds several splits: {some(parts)}.", parts)
    return files


def _label_origin(spec: Spec, tars: list[Tar], labelled: bool) -> str | None:
    """Chosen once for the whole source, from its first samples that have an image."""
    pictured = ((s, tar) for tar in tars[:8] for s in _whole_samples(tar) if s.image)
    probed = list(islice(pictured, PROBED_SAMPLES))
    if not probed:
        raise UsageError(f"{spec.location} holds no images, or is not a tar archive.")
    if not labelled:
        return None
    fields = {key: value for sample, _ in probed for key, value in sample.fields().items()}
    # A name says more than the number in `cls`, and matches the folders of other sources.
    usual = [*(key for key in _FIELDS if is_text(fields.get(key))), "cls", *_FIELDS, "caption"]
    if len({Labels("folder").of(*pair) for pair in probed} - {""}) > 1:
        usual.append("folder")
    for origin in [spec.options["label"]] if "label" in spec.options else usual:
        if any(Labels(origin).of(*pair) for pair in probed):
            return origin
    members = {extension for sample, _ in probed for extension in sample.extensions}
    has = some(members) + (f", with the JSON fields {some(fields, 20)}" if fields else "")
    raise UsageError(
        f"The samples of {spec} have no label there. They hold {has}. Give "
        f"{spec.location}#label=NAME, with a field's name, cls, caption, folder (the "
        "image's within the tar) or shard (the tar's name)."
    )


def _whole_samples(tar: Tar) -> Iterator[Sample]:
    with suppress(DamagedTar):  # Indexing reports it.
        yield from read_samples(tar.file, images=False)
