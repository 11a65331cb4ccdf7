"""ImageNet's folders, and SimTrans's benchmark of it with WebVision."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from weakshot.core.errors import UsageError
from weakshot.data_pipes.sources.kinds import Content
from weakshot.data_pipes.storage.locations import Location
from weakshot.jobs.reproduce.datasets.layout import (
    Dataset,
    Layout,
    Readers,
    class_folders,
    lines_of,
    listed,
    named,
    read_matlab,
    subfolders,
)

ORIGIN = "ILSVRC2012, from https://image-net.org/download.php"
NOVEL_CLASSES = 118


@dataclass(frozen=True)
class ImageNet:
    """Where ILSVRC2012's files are."""

    train: Location
    val: Location
    devkit: tuple[Location, Location] | None
    """meta.mat and the ground truth, unless `val` is sorted into folders."""

    @classmethod
    def find(cls, layout: Layout) -> "ImageNet":
        """Locate the files. The first class's folder tells its `train` from another data set's."""
        train = layout.need(ORIGIN, "train/n01440764").parent
        val = layout.need(ORIGIN, "val", beside="train/n01440764")
        if val.name == "val" and (val / "n01440764").is_dir():
            return cls(train, val, None)
        meta, truth = (
            layout.need(f"the devkit of {ORIGIN}", name, f"ILSVRC2012_devkit_t12/data/{name}")
            for name in ("meta.mat", "ILSVRC2012_validation_ground_truth.txt")
        )
        return cls(train, val, (meta, truth))

    @property
    def wnids(self) -> list[str]:
        """The WordNet ids of the training folders, sorted."""
        return [name for name in subfolders(self.train) if re.fullmatch(r"n\d{8}", name)]

    def test_set(self, classes: Collection[str]) -> list[Content]:
        """List the validation images of these classes, which the papers test on."""
        if self.devkit is None:
            return [class_folders(self.val, classes)]
        meta, truth = self.devkit
        synsets = read_matlab(meta, "synsets")
        wnids = {str(int(synset["ILSVRC2012_ID"])): str(synset["WNID"]) for synset in synsets}
        labels = (named(wnids, key, truth) for (key,) in lines_of(truth, r"(\d+)", "ILSVRC id"))
        rows = ((f"ILSVRC2012_val_{n:08d}.JPEG", name) for n, name in enumerate(labels, 1))
        return listed(self.val, (row for row in rows if row[1] in classes))


def with_webvision(layout: Layout) -> Dataset:
    """Read ImageNet with WebVision. As in the authors' code, the first 118 WNIDs are novel."""
    imagenet = ImageNet.find(layout)
    origin = "WebVision 1.0, from https://data.vision.ee.ethz.ch/cvl/webvision/"
    synsets = layout.need(origin, "info/synsets.txt")
    lists = [
        layout.need(origin, f"info/train_filelist_{site}.txt") for site in ("google", "flickr")
    ]
    layout.check("ImageNet with WebVision")
    lines = lines_of(synsets, r"(n\d{8})\b.*", "WNID words")
    wnids = {str(number): wnid for number, (wnid,) in enumerate(lines)}
    novel = set(sorted(wnids.values())[:NOVEL_CLASSES])
    web = [
        (path, label)
        for file in lists
        for path, key in lines_of(file, r"(.+)\s(\d+)", "path label")
        if (label := named(wnids, key, file)) in novel
    ]
    if not (base := [name for name in imagenet.wnids if name not in novel]):
        raise UsageError(f"{imagenet.train} has no base class. Unpack all of it.")
    readers: Readers = {
        "web": lambda: listed(synsets.parent.parent, web),
        "base": lambda: [class_folders(imagenet.train, base)],
        "test": lambda: imagenet.test_set({label for _, label in web}),
    }
    expected = {"web": (118, 118 * 2423), "base": (882, 882 * 1279), "test": (118, 118 * 50)}
    return Dataset("ImageNet", readers, expected, folders=[imagenet.train], wants_base_only=True)
