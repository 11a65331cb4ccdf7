"""CIFAR-100, from its binary version. Its web set is clean until a recipe flips labels."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from weakshot.core.errors import UsageError
from weakshot.core.rng import generator
from weakshot.data_pipes.sources.kinds import Content
from weakshot.data_pipes.sources.listing import Entry, sorted_listing
from weakshot.data_pipes.storage.locations import Location, read_range, stat
from weakshot.jobs.reproduce.datasets.layout import Dataset, Known, Layout, lines_of

PIXELS, RECORD = 3 * 32 * 32, 2 + 3 * 32 * 32
"""A record is a byte for the superclass, a byte for the class, and three colour planes."""
ORIGIN = (
    "cifar-100-binary.tar.gz, from https://www.cs.toronto.edu/~kriz/cifar.html. The Python "
    "version is a pickle, which weakshot never loads"
)


@dataclass(frozen=True)
class Record:
    """One image of a binary file, which reads as a PNG."""

    file: Location
    row: int

    def read_bytes(self) -> bytes:
        planes = np.frombuffer(read_range(self.file, self.row * RECORD + 2, PIXELS), np.uint8)
        Image.fromarray(planes.reshape(3, 32, 32).transpose(1, 2, 0)).save(
            png := io.BytesIO(), "PNG"
        )
        return png.getvalue()


def cifar100(layout: Layout) -> Dataset:
    """A quarter of the superclasses are novel, whole, so that flips stay among novel classes."""
    train, test, names_file = (
        layout.need(ORIGIN, f"cifar-100-binary/{name}")
        for name in ("train.bin", "test.bin", "fine_label_names.txt")
    )
    layout.check("CIFAR-100")
    names = [name for (name,) in lines_of(names_file, r"(\S+)", "a class's name")]
    labels = {file: _labels(file, len(names)) for file in (train, test)}
    coarse = np.unique(labels[train][:, 0])
    novel = generator(0, "superclasses").permutation(coarse)[: max(1, len(coarse) // 4)]

    def entries(file: Location, is_novel: bool) -> list[Entry]:
        rows = np.flatnonzero(np.isin(labels[file][:, 0], novel) == is_novel)
        stamp = stat(file).stamp
        pairs = zip(rows.tolist(), labels[file][rows, 1].tolist(), strict=True)
        return [
            Entry(f"{file.name}/{n:05d}.png", names[c], PIXELS, stamp, Record(file, n))
            for n, c in pairs
        ]

    def reader(file: Location, is_novel: bool) -> list[Content]:
        return [sorted_listing(file.parent, entries(file, is_novel), [])]

    readers = {
        "web": lambda: reader(train, True),
        "base": lambda: reader(train, False),
        "test": lambda: reader(test, True),
    }
    truth = {f"web/{entry.source}": entry.label for entry in entries(train, True)}
    groups = {names[fine]: str(group) for group, fine in np.unique(labels[train], axis=0).tolist()}
    expected = {"web": (25, 12_500), "base": (75, 37_500), "test": (25, 2500)}
    return Dataset("CIFAR-100", readers, expected, Known(truth, groups))


def _labels(file: Location, classes: int) -> np.ndarray:
    """[N, 2]: the superclass and the class."""
    data = np.frombuffer(file.read_bytes(), np.uint8)
    if not len(data) or len(data) % RECORD or data[1::RECORD].max() >= classes:
        raise UsageError(f"{file} is cut short, or is not CIFAR-100's. Download it again.")
    return data.reshape(-1, RECORD)[:, :2].copy()
