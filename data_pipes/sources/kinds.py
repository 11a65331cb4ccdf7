"""Telling what kind of source a SRC is, and opening it."""

import posixpath
from collections import Counter
from collections.abc import Sequence

from weakshot.core.errors import UsageError, some
from weakshot.data_pipes.manifest import Manifest, is_pack, open_pack
from weakshot.data_pipes.sources import tables
from weakshot.data_pipes.sources.folders import enclosing_zip, list_folder
from weakshot.data_pipes.sources.listing import Entry, Listing
from weakshot.data_pipes.sources.npz import Archive, open_archive
from weakshot.data_pipes.sources.rows import is_image_name
from weakshot.data_pipes.sources.shards import Shards, holds_shards, is_pattern, open_shards
from weakshot.data_pipes.sources.spec import Spec, WrongLevel
from weakshot.data_pipes.sources.tars import is_tar
from weakshot.data_pipes.storage.locations import stat

Content = Listing | Shards | Manifest | Archive
"""Files to pack, other tools' shards, the output of `weakshot pack`, or features."""

SPLITS = {"train": "web", "training": "web", "val": "val", "valid": "val", "validation": "val"}
SPLITS |= {role: role for role in ("web", "base", "clean", "test")} | {"testing": "test"}
"""The names that parts of a data set go by, and the role that each suits."""


def group_specs(specs: Sequence[Spec]) -> list[list[Spec]]:
    """Group the specs into sources: tars with one folder and the same options form one.

    A shell expands a pattern into many arguments, which the user meant as one source. Any other
    spec is a group of its own.
    """
    groups: dict[object, list[Spec]] = {}
    for number, spec in enumerate(specs):
        together = (spec.location.parent, *spec.options.items())
        groups.setdefault(together if is_tar(spec.location.name) else number, []).append(spec)
    return list(groups.values())


def open_source(specs: Sequence[Spec], *, labelled: bool = True, alone: bool = True) -> Content:
    """Detect a source's kind and open it, without decoding any image.

    Args:
        specs: One of the groups that `group_specs` returns.
        labelled: Whether the images need labels. For prediction they do not.
        alone: Whether no other source adds classes to it. A folder with one class is then suspected
            of being a wrapper around the real classes.

    Raises:
        WrongLevel: If the path holds splits or a wrapper, and another path would work.
    """
    spec, location = specs[0], specs[0].location
    is_file, suffix = location.is_file(), location.suffix.lower()
    if is_pattern(location) or (is_file and is_tar(location.name)):
        return open_shards(specs, labelled=labelled)
    if is_file and suffix in tables.SUFFIXES:
        return tables.list_table(spec, labelled=labelled)
    if is_file and suffix == ".npz":
        spec.allow((), "features")
        return open_archive(location, labelled=labelled)
    if not enclosing_zip(location):
        if is_file:
            return _lone_file(spec, labelled)
        if is_pack(location):
            spec.allow((), "a pack")
            return open_pack(location)
        if not location.is_dir():
            raise UsageError(f"{location} does not exist.")
        if holds_shards(location):
            return open_shards(specs, labelled=labelled)
    spec.allow((), "a folder")
    listing = list_folder(location, labelled=labelled)
    if labelled:
        _check_level(listing, alone)
    return listing


def class_counts(content: Content) -> Counter[str]:
    """Count the images of each class. For large sets of shards, only a preview is counted."""
    return content.counts if isinstance(content, Listing | Shards) else content.class_counts()


def _lone_file(spec: Spec, labelled: bool) -> Listing:
    file = spec.location
    if file.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UsageError(f"{file} is a spreadsheet. Save it as CSV UTF-8, and give that.")
    if labelled:
        raise UsageError(
            f"{file} is a file of no kind that holds labelled images. Give a folder per class, a "
            f"zip, WebDataset shards, an .npz, or a table ({', '.join(tables.SUFFIXES)})."
        )
    return Listing(file.parent, [Entry(file.name, "", *stat(file))], [])


def _check_level(listing: Listing, alone: bool) -> None:
    """Refuse a folder whose "classes" are really the folders that hold the classes."""
    inside: dict[str, set[str]] = {}
    loose = 0
    for entry in listing.entries:
        top, second, *deeper = entry.source.split("/", 2)
        held = inside.setdefault(top, set())
        if deeper or is_tar(second):
            held.add(second)
        else:
            loose += is_image_name(second)
    splits = {key: top for top in inside if (key := top.lower().removesuffix(".zip")) in SPLITS}
    # A class may be called "train", so it takes two such names, holding folders or standing alone.
    nested = any(len(inside[top]) > 1 for top in splits.values())
    if len(splits) > 1 and (nested or len(splits) == len(inside)):
        parts = {key: Spec(listing.root / top) for key, top in splits.items()}
        raise WrongLevel(f"{listing.root} holds the splits {some(splits)}, not classes.", parts)
    if alone and len(inside) == 1 and not loose:
        _check_wrapper(listing)


def _check_wrapper(listing: Listing) -> None:
    """Look through any folders that hold one folder and nothing else."""
    ends = (listing.entries[0], listing.entries[-1])
    shared = posixpath.commonpath([posixpath.dirname(entry.source) for entry in ends])
    parts = {entry.source[len(shared) + 1 :].partition("/")[:2] for entry in listing.entries}
    held = {name for name, slash in parts if slash or is_tar(name)}
    loose = any(is_image_name(name) for name, slash in parts if not slash)
    if not loose and (len(held) > 1 or any(map(is_tar, held))):
        problem = f"{listing.root} has one class only, {shared!r}, which holds {some(held)}."
        raise WrongLevel(problem, {"": Spec(listing.root / shared)})
