import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from weakshot import UsageError
from weakshot.jobs.reproduce.datasets import READERS, TASK, Library
from weakshot.jobs.reproduce.datasets.fine_grained import AIRCRAFT_NOVEL, CUB_NOVEL


def opened(root, name, backbone="base:resnet10"):
    library = Library(root)
    return library[library.open(name, backbone)]


def labels(dataset, role):
    return {entry.source: entry.label for entry in dataset.source(role)[0].content.entries}


def test_the_novel_lists_have_the_papers_sizes():
    assert (len({*CUB_NOVEL}), len({*AIRCRAFT_NOVEL})) == (50, 25)


@pytest.mark.parametrize(
    ("name", "novel", "base"),
    [
        ("cub", ["004.Bird_4", "012.Bird_12", "055.Evening_Grosbeak"], 4),
        ("aircraft", ["A321", "Cessna 172", "F/A-18"], 3),
        ("cars", ["Model A", "Model E"], 6),
    ],
)
def test_fine_grained_sets_split_as_in_the_paper(miniatures, name, novel, base):
    dataset = opened(miniatures / "features", name)
    assert dataset.counts("web") == dict.fromkeys(novel, 6)
    assert [*dataset.counts("base").values()] == [4] * base
    assert dataset.counts("test") == dict.fromkeys([*novel, *dataset.counts("base")], 2)
    assert labels(dataset, "base").keys().isdisjoint(labels(dataset, "test"))


def test_imagenets_validation_ids_go_through_the_devkit(miniatures):
    dataset = opened(miniatures / "features", "imagenet")
    novel = [f"n0144076{n}" for n in (4, 5, 6)]
    assert [*labels(dataset, "test").values()] == novel
    assert dataset.counts("web") == dict.fromkeys(novel, 12)
    assert dataset.counts("base").keys().isdisjoint(novel)


def test_cifar_keeps_whole_superclasses_and_its_pixels(miniatures):
    dataset = opened(miniatures / "features", "cifar100")
    assert len({dataset.known.groups[name] for name in dataset.counts("web")}) == 1
    assert (len(dataset.counts("web")), len(dataset.counts("base"))) == (3, 9)
    entry = dataset.source("web")[0].content.entries[1]
    stored = np.fromfile(entry.file.file, np.uint8).reshape(-1, 3074)[entry.file.row]
    pixels = np.asarray(Image.open(io.BytesIO(entry.file.read_bytes())))
    assert entry.label == f"class_{stored[1]}"
    assert (pixels[..., 1].ravel() == stored[1026:2050]).all()


def test_imagenets_shots_are_the_first_columns_of_the_mapped_splits(miniatures):
    root = miniatures / "features"
    dataset, table = opened(root, "lowshot-imagenet"), np.load(root / "mapped_splits_2.npy")
    splits = json.loads((root / "imagenet_lowshot_category_splits.json").read_text())
    novel = splits["novel_classes_1"] + splits["novel_classes_2"]
    first = {int(row) for row, position in dataset.known.shots[1].items() if position < 2}
    assert first == {*table[novel, :2].ravel().tolist()}
    (clean,) = (source.content for source in dataset.source("clean"))
    whole = np.load(root / "imagenet_train_resnet10.npz")["features_all"]
    assert (np.concatenate([*clean.chunks()]) == whole[clean.column("source").astype(int)]).all()


@pytest.mark.parametrize("shots", [1, 5])
def test_places_shots_are_those_of_legacy_numpy(miniatures, shots):
    root = miniatures / "features"
    stored = np.load(root / "places365_train_resnet10.npz")["labels_all"]
    wanted = set()
    for phase in ("val", "test"):
        rng = np.random.RandomState(3)
        for number in np.load(root / f"places365_novel_classes_{phase}_phase.npy"):
            wanted |= {*rng.choice(np.flatnonzero(stored == number), shots, False).tolist()}
    dataset = opened(root, "places365")
    assert {
        int(row) for row, position in dataset.known.shots[2].items() if position < shots
    } == wanted
    assert dataset.counts("base").keys().isdisjoint(dataset.counts("web"))


@pytest.mark.parametrize("name", ["lowshot-imagenet", "places365"])
def test_the_route_by_images_has_the_same_classes(miniatures, name):
    by_images, by_features = (opened(miniatures / route, name) for route in ("images", "features"))
    assert not by_images.is_features
    assert [*map(len, by_images.known.phases)] == [*map(len, by_features.known.phases)] == [3, 6]
    novel = {name for phase in by_images.known.phases for name in phase}
    assert all(by_images.counts(role).keys() == novel for role in ("web", "clean", "test"))
    assert len(by_images.counts("base").keys() - novel) == 3


@pytest.mark.parametrize("name", sorted(READERS.keys() - {TASK}))
def test_a_missing_data_set_says_what_to_get_and_where(tmp_path, name):
    with pytest.raises(UsageError, match=r"(?s)lacks these.*\n  \S+.*: .*https?://"):
        opened(tmp_path, name)


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("cub", "CUB_200_2011/images.txt", r"images.txt, line 1 is not `id NNN.Name/file`"),
        ("cars", "CampCar/misc/make_model_name.mat", "not a MATLAB file"),
        ("cifar100", "cifar-100-binary/test.bin", "cut short"),
        ("lowshot-imagenet", "mapped_splits_4.npy", "not an array"),
        ("lowshot-imagenet", "imagenet_lowshot_category_splits.json", "not the low-shot split"),
    ],
)
def test_an_error_page_in_a_files_place_is_named(miniatures, tmp_path, name, file, message):
    shutil.copytree(miniatures / "features", tmp_path / "data")
    (tmp_path / "data" / file).write_text("<html>403 Forbidden</html>" * 9)
    with pytest.raises(UsageError, match=message):
        opened(tmp_path, name)
