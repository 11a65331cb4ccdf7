"""Low-shot ImageNet and Places365 with YFCC100M: from Iscen et al.'s features, or from images."""

import io
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np

from weakshot.core.errors import UsageError, some
from weakshot.core.rng import generator
from weakshot.data_pipes.sources.kinds import Content, class_counts
from weakshot.data_pipes.sources.listing import Entry, Listing, sorted_listing
from weakshot.data_pipes.sources.npz import Archive, open_archive
from weakshot.data_pipes.storage.locations import Location
from weakshot.jobs.inputs.noise import class_ranks
from weakshot.jobs.reproduce.datasets.imagenet import ImageNet
from weakshot.jobs.reproduce.datasets.layout import (
    BASE_ONLY,
    SOURCE_ENDINGS,
    Dataset,
    Known,
    Layout,
    Readers,
    any_source,
    class_folders,
    lines_of,
    listed,
    named,
)

ISCEN = "the links at https://github.com/google-research/noisy-fewshot-learning"
NETWORKS = {f"{BASE_ONLY}resnet10": "resnet10", f"{BASE_ONLY}resnet50": "resnet50pca"}
IMAGENET_SPLITS = "imagenet_lowshot_category_splits.json"
TRIALS, MAX_SHOTS = 5, 20
EXPECTED = {
    "imagenet": {"web": (611, 3_744_994), "test": (611, 611 * 50), "base": (389, 389 * 1281)},
    "places365": {"web": (365, 9_720_957), "test": (365, 365 * 100), "base": (389, 389 * 1281)},
}
TITLES = {"imagenet": "Low-shot ImageNet", "places365": "Low-shot Places365"}
_BY_IMAGES = "Or start from the images themselves, as docs/reference/recipes.md describes."
Phases = Sequence[Sequence[int]]
"""The validation classes, then the test classes."""
Row = TypeVar("Row", Entry, tuple[str, str])


def imagenet(layout: Layout) -> Dataset:
    """Read Low-shot ImageNet, as features if the backbone's are there, or else as images."""
    splits = layout.need(ISCEN, IMAGENET_SPLITS)
    if _has_features(layout, "imagenet"):
        files = _feature_files(layout, "imagenet")
        trials = [layout.need(ISCEN, f"mapped_splits_{n + 1}.npy") for n in range(TRIALS)]
        layout.check(TITLES["imagenet"], _BY_IMAGES)
        (*phases, base), train = _imagenet_splits(splits), open_archive(files[0])
        shots = [_mapped_shots(file, train, [*phases[0], *phases[1]]) for file in trials]
        return _of_features("imagenet", train, files, phases, shots, lambda: [_only(train, base)])
    folders, web = ImageNet.find(layout), _yfcc(layout, "imagenet")
    layout.check(TITLES["imagenet"])
    *wnids, base_wnids = _as_wnids(_imagenet_splits(splits), folders)
    novel = {*wnids[0], *wnids[1]}
    readers: Readers = {
        "clean": lambda: [_shot_pool(class_folders(folders.train, sorted(novel)))],
        "test": lambda: folders.test_set(novel),
        "base": lambda: [class_folders(folders.train, base_wnids)],
    }
    return _of_images("imagenet", readers, web, wnids)


def places365(layout: Layout) -> Dataset:
    """Read Low-shot Places365, as features if the backbone's are there, or else as images."""
    splits = [layout.need(ISCEN, f"places365_novel_classes_{p}_phase.npy") for p in ("val", "test")]
    if _has_features(layout, "places365"):
        files = _feature_files(layout, "places365")
        layout.check(TITLES["places365"], _BY_IMAGES)
        phases, train = [_array(file, 1).tolist() for file in splits], open_archive(files[0])
        shots = [_drawn_shots(train, phases, trial + 1) for trial in range(TRIALS)]
        return _of_features("places365", train, files, phases, shots, _imagenet_base(layout))
    origin = (
        "Places365-Standard and its file lists, from http://places2.csail.mit.edu/download.html"
    )
    lists = ("categories_places365.txt", "places365_train_standard.txt", "places365_val.txt")
    categories, *lists_found = (layout.need(origin, name) for name in lists)
    roots = [layout.need(origin, f"{part}_256", f"{part}_large") for part in ("data", "val")]
    web, readers = _yfcc(layout, "places365"), Readers()
    if layout.backbone.startswith(BASE_ONLY):  # The backbone trains on ImageNet's base classes.
        folders, base_file = ImageNet.find(layout), layout.need(ISCEN, IMAGENET_SPLITS)
        readers["base"] = lambda: [
            class_folders(folders.train, _as_wnids(_imagenet_splits(base_file), folders)[2])
        ]
    layout.check(TITLES["places365"])
    names = {key: name for name, key in lines_of(categories, r"/./(\S+)\s+(\d+)", "/a/name id")}

    def rows(file: Location) -> list[tuple[str, str]]:
        lines = lines_of(file, r"/?(\S+)\s+(\d+)", "path id")
        return [(path, named(names, key, file)) for path, key in lines]

    readers["clean"] = lambda: listed(roots[0], _sampled(rows(lists_found[0])))
    readers["test"] = lambda: listed(roots[1], rows(lists_found[1]))
    by_name = [[named(names, str(n), file) for n in _array(file, 1).tolist()] for file in splits]
    return _of_images("places365", readers, web, by_name)


def _has_features(layout: Layout, name: str) -> bool:
    """Whether to read features: the backbone has some, and not only the images are there."""
    if layout.backbone not in NETWORKS:
        return False
    images = layout.look(*(f"yfcc_{name}{ending}" for ending in SOURCE_ENDINGS))
    return not images or layout.look(f"{name}_train_{NETWORKS[layout.backbone]}.npz") is not None


def _feature_files(layout: Layout, name: str) -> list[Location]:
    network = NETWORKS[layout.backbone]
    stems = [f"{name}_{part}_{network}" for part in ("train", "val")]
    stems += [f"yfcc_{name}_{network}_{phase}" for phase in ("val", "test")]
    return [layout.need(ISCEN, f"{stem}.npz") for stem in stems]


def _of_features(
    name: str,
    train: Archive,
    files: Sequence[Location],
    phases: Phases,
    shots: Sequence[Mapping[str, int]],
    base: Callable[[], Sequence[Content]] | None,
) -> Dataset:
    drawn = np.zeros(len(train), bool)
    drawn[[int(row) for trial in shots for row in trial]] = True
    readers: Readers = {
        "web": lambda: [
            _only(open_archive(f), phase) for f, phase in zip(files[2:], phases, strict=True)
        ],
        "clean": lambda: [train.only(drawn)],
        "test": lambda: [_only(open_archive(files[1]), [*phases[0], *phases[1]])],
    }
    known = Known(shots=shots, phases=[[*map(str, phase)] for phase in phases])
    return Dataset(TITLES[name], readers | ({"base": base} if base else {}), EXPECTED[name], known)


def _of_images(
    name: str, readers: Readers, web: Location, phases: Sequence[Sequence[str]]
) -> Dataset:
    def checked() -> list[Content]:
        (content,) = any_source(web)
        if any((found := class_counts(content).keys()).isdisjoint(phase) for phase in phases):
            raise UsageError(
                f"{web} has {some(found)}, and needs both validation and test classes, named like "
                f"{phases[0][0]!r} and {phases[1][0]!r}."
            )
        return [content]

    known, readers = Known(phases=phases), readers | {"web": checked}
    return Dataset(TITLES[name], readers, EXPECTED[name], known, [web], wants_base_only=True)


def _yfcc(layout: Layout, name: str) -> Location:
    origin = "a folder, shards or a table of the web images, which `weakshot yfcc` selects"
    return layout.need(origin, *(f"yfcc_{name}{ending}" for ending in SOURCE_ENDINGS))


def _only(archive: Archive, classes: Collection[int]) -> Archive:
    if not (kept := archive.labels([*map(str, classes)]) >= 0).any():
        raise UsageError(f"{archive.path} has none of the split's classes. Download it again.")
    return archive.only(kept)


def _imagenet_base(layout: Layout) -> Callable[[], Sequence[Content]] | None:
    """For ProtoNets on Places365, whose class numbers these must not collide with."""
    file, splits = map(
        layout.look, (f"imagenet_train_{NETWORKS[layout.backbone]}.npz", IMAGENET_SPLITS)
    )
    if file is None or splits is None:
        return None
    base = _imagenet_splits(splits)[2]
    return lambda: [
        _only(open_archive(file), base).renamed({str(n): f"imagenet {n}" for n in base})
    ]


def _imagenet_splits(file: Location) -> list[list[int]]:
    """The validation, test and base classes."""
    try:
        content = json.loads(file.read_bytes())
        return [
            [*map(int, content[k])] for k in ("novel_classes_1", "novel_classes_2", "base_classes")
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{file} is not the low-shot split. Download it again.") from error


def _as_wnids(parts: Phases, folders: ImageNet) -> list[list[str]]:
    wnids, count = folders.wnids, sum(map(len, parts))
    if len(wnids) != count:
        raise UsageError(
            f"{folders.train} has {len(wnids):,} class folders, and the split numbers {count:,}. "
            "Unpack them all."
        )
    return [[wnids[number] for number in part] for part in parts]


def _array(file: Location, dimensions: int) -> np.ndarray:
    try:
        values = np.load(io.BytesIO(file.read_bytes()))
    except (ValueError, EOFError) as error:
        raise UsageError(f"{file} is not an array of numbers. Download it again.") from error
    if (
        not isinstance(values, np.ndarray)
        or values.ndim != dimensions
        or values.dtype.kind not in "iu"
    ):
        raise UsageError(f"{file} is not the array of the split. Download it again.")
    return values


def _mapped_shots(file: Location, train: Archive, classes: list[int]) -> dict[str, int]:
    """A class's k shots are the first k columns of its row."""
    table, labels = _array(file, 2), train.labels([*map(str, classes)])
    fits = max(classes) < len(table) and table.max() < len(train)
    if not fits or (labels[table[classes]] != np.arange(len(classes))[:, None]).any():
        raise UsageError(f"The rows in {file} are not those of {train.path}. Download both again.")
    return {
        str(row): position for rows in table[classes].tolist() for position, row in enumerate(rows)
    }


def _drawn_shots(train: Archive, phases: Phases, seed: int) -> dict[str, int]:
    """As Iscen et al. draw them. NumPy's legacy `choice` takes the start of a permutation."""
    shots: dict[str, int] = {}
    for classes in phases:
        rng, labels = np.random.RandomState(seed), train.labels([*map(str, classes)])
        for number in range(len(classes)):
            rows = rng.permutation(np.flatnonzero(labels == number))[:MAX_SHOTS]
            shots |= {str(row): position for position, row in enumerate(rows.tolist())}
    return shots


def _sampled(rows: Sequence[Row]) -> list[Row]:
    """Enough of each class for the trials to draw their shots from, so that no more are packed."""
    labels = np.unique([row[1] for row in rows], return_inverse=True)[1]
    ranks = class_ranks(labels, generator(0, "shot pool").random(len(rows)))
    return [rows[at] for at in np.flatnonzero(ranks < TRIALS * MAX_SHOTS).tolist()]


def _shot_pool(listing: Listing) -> Listing:
    return sorted_listing(listing.root, _sampled(listing.entries), listing.skipped)
