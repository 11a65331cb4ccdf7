"""CUB, FGVC-Aircraft and CompCars, with SimTrans's web images and splits."""

from collections.abc import Collection

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.locations import Location
from weakshot.jobs.inputs.class_names import folded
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

SIMTRANS = "the links at https://github.com/bcmi/SimTrans-Weak-Shot-Classification"
CUB_NOVEL = (
    *(4, 12, 23, 26, 28, 31, 33, 43, 45, 49, 52, 55, 70, 72, 77, 84, 87, 91, 94, 97, 98, 103, 104),
    *(111, 113, 119, 123, 124, 127, 130, 132, 136, 138, 139, 143, 148, 156, 157, 161, 163, 164),
    *(165, 168, 169, 173, 180, 188, 190, 191, 200),
)
AIRCRAFT_NOVEL = (
    *("F/A-18", "Eurofighter Typhoon", "DHC-6", "C-130", "SR-20", "Gulfstream V", "DHC-1"),
    *("CRJ-900", "757-300", "Fokker 70", "PA-28", "Saab 2000", "Tu-154", "Spitfire", "Model B200"),
    *("Saab 340", "An-12", "Cessna 208", "A321", "DR-400", "Cessna 525", "ATR-72"),
    *("Gulfstream IV", "737-200", "Cessna 172"),
)
Rows = list[tuple[str, str]]


def cub(layout: Layout) -> Dataset:
    """Read CUB-200-2011, with the web images of its novel classes."""
    origin = "CUB_200_2011.tgz, from https://www.vision.caltech.edu/datasets/cub_200_2011/"
    images, paths, split = (
        layout.need(origin, f"CUB_200_2011/{name}")
        for name in ("images", "images.txt", "train_test_split.txt")
    )
    web = layout.need(SIMTRANS, "CUB_web")
    layout.check("CUB")
    parts = {row[0]: row[1] for row in lines_of(split, r"(\d+)\s+([01])", "id is_training")}
    rows: dict[str, Rows] = {"0": [], "1": []}
    for key, path, folder in lines_of(paths, r"(\d+)\s+((\d{3}\.[^/]+)/.+)", "id NNN.Name/file"):
        rows[named(parts, key, paths)].append((path, folder))
    novel = {name for _, name in rows["0"] if int(name[:3]) in CUB_NOVEL}
    counts = ((150, 30, 30), (50, 1000, 30))
    return _weak_shot("CUB", images, rows["1"], rows["0"], web, novel, *counts)


def aircraft(layout: Layout) -> Dataset:
    """Read FGVC-Aircraft's variants, with the web images of the novel ones."""
    origin = "fgvc-aircraft-2013b.tar.gz, from https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/"
    images, *lists = (
        layout.need(origin, f"fgvc-aircraft-2013b/data/{name}")
        for name in ("images", "images_variant_trainval.txt", "images_variant_test.txt")
    )
    web = layout.need(SIMTRANS, "hardest_new_set")
    layout.check("FGVC-Aircraft")
    train, test = (
        [(f"{key}.jpg", name) for key, name in lines_of(file, r"(\d+)\s+(.+)", "id variant")]
        for file in lists
    )
    novel = {name for _, name in test if name in AIRCRAFT_NOVEL}
    return _weak_shot(
        "FGVC-Aircraft", images, train, test, web, novel, (75, 67, 33), (25, 1000, 33)
    )


def cars(layout: Layout) -> Dataset:
    """Read CompCars with WebCars. Every fourth of the web folders is a novel class."""
    origin = "CompCars' data/, from https://mmlab.ie.cuhk.edu.hk/datasets/comp_cars/"
    images = layout.need(origin, "image", beside="misc")
    names_file = layout.need(origin, "misc/make_model_name.mat")
    lists = [
        layout.need(origin, f"train_test_split/classification/{p}.txt") for p in ("train", "test")
    ]
    web = layout.need(f"WebCars, from {SIMTRANS}", "web_data")
    layout.check("CompCars")
    cells = enumerate(read_matlab(names_file, "model_names").ravel().tolist(), 1)
    models = {str(key): " ".join(name.split()) for key, name in cells if isinstance(name, str)}
    pattern, form = r"(\d+/(\d+)/.+)", "make/model/year/file"
    train, test = (
        [(path, named(models, key, file)) for path, key in lines_of(file, pattern, form)]
        for file in lists
    )
    classes, folders = {name for _, name in test}, subfolders(web)
    if len(folders) < len(classes):
        raise UsageError(
            f"{web} has {len(folders)} folders for {len(classes)} models. The split takes every "
            "fourth, so unpack them all."
        )
    chosen = {*map(folded, folders[::4])}
    novel = {name for name in classes if folded(name.replace("/", "")) in chosen}
    return _weak_shot("CompCars", images, train, test, web, novel, (323, 37, 34), (108, 510, 36))


def _weak_shot(
    title: str,
    images: Location,
    train: Rows,
    test: Rows,
    web: Location,
    novel: Collection[str],
    base_counts: tuple[int, int, int],
    novel_counts: tuple[int, int, int],
) -> Dataset:
    """Counts are the paper's Table 1: classes, and training and test images a class."""
    if len(novel) < 2:
        raise UsageError(f"The test list of {title} lacks the novel classes. Download it again.")
    readers: Readers = {
        "web": lambda: [class_folders(web, sorted(novel))],
        "base": lambda: listed(images, (row for row in train if row[1] not in novel)),
        "test": lambda: listed(images, test),
    }
    parts = {"base": base_counts, "web": novel_counts}
    expected = {role: (classes, classes * each) for role, (classes, each, _) in parts.items()}
    tested = [(classes, classes * each) for classes, _, each in parts.values()]
    expected["test"] = (tested[0][0] + tested[1][0], tested[0][1] + tested[1][1])
    return Dataset(title, readers, expected, folders=[web])
