"""Miniatures of the papers' data sets in their real layouts, and every recipe run on them.

python -m weakshot.benchmarks.miniatures DIR [--splits FOLDER] [--recipe NAME]...

FOLDER holds Iscen et al.'s split files and WebVision's synsets.txt. Without it the splits are
made up, and smaller. The pictures are patchworks, so the figures mean nothing.
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image
from scipy.io import savemat

from weakshot.jobs.reproduce.datasets.low_shot import IMAGENET_SPLITS

WEB, TRAIN, TEST, WIDTH = 6, 4, 2, 16
SMALL = (
    "--quick",
    "--image-size=32",
    "--set=network.pretrained=false",
)
_rng = np.random.default_rng(0)


def pixels(kind: int) -> np.ndarray:
    colours = np.random.default_rng(kind).integers(0, 256, (4, 4, 3))
    noisy = np.kron(colours, np.ones((8, 8, 1))) + _rng.normal(0, 20, (32, 32, 3))
    return noisy.clip(0, 255).astype(np.uint8)


def picture(file: Path, kind: int) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels(kind)).save(file, "JPEG")


def web_folder(folder: Path, kind: int, count: int = WEB) -> None:
    """Its last image is an outlier."""
    for number in range(count):
        picture(folder / f"{number}.jpg", kind + 5000 * (number == count - 1))


def write_lines(file: Path, lines: Iterable[object]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{line}\n" for line in lines))


def cub(root: Path) -> None:
    folder, rows = root / "CUB_200_2011", []
    for kind in (1, 2, 3, 4, 5, 12, 55):
        name = f"{kind:03d}.{'Evening_Grosbeak' if kind == 55 else f'Bird_{kind}'}"
        web_folder(root / "CUB_web" / name, kind)
        for number in range(TRAIN + TEST):
            rows.append((f"{name}/{number}.jpg", int(number < TRAIN)))
            picture(folder / "images" / rows[-1][0], kind)
    for at, file in enumerate(("images.txt", "train_test_split.txt")):
        write_lines(folder / file, (f"{key} {row[at]}" for key, row in enumerate(rows, 1)))


def aircraft(root: Path) -> None:
    folder = root / "fgvc-aircraft-2013b" / "data"
    variants = ("F/A-18", "Cessna 172", "A321", "F-16A/B", "Boeing 717", "DC-3")
    for part, (name, count) in enumerate((("trainval", TRAIN), ("test", TEST))):
        keys = [
            (f"00{part}{kind}{n:03d}", kind) for kind in range(len(variants)) for n in range(count)
        ]
        write_lines(folder / f"images_variant_{name}.txt", (f"{k} {variants[v]}" for k, v in keys))
        for key, kind in keys:
            picture(folder / "images" / f"{key}.jpg", kind)
    for kind, variant in enumerate(variants[:3]):
        web_folder(root / "hardest_new_set" / variant, kind)


def cars(root: Path) -> None:
    folder, names = root / "CampCar", [f"Model {letter} " for letter in "HGFEDCBA"]
    cells = np.empty((len(names) + 1, 1), object)
    cells[:, 0] = [np.empty((0, 0)), *names]
    for name, count in (("train", TRAIN), ("test", TEST)):
        rows = [
            (f"7/{kind + 2}/2012/{name}{n}.jpg", kind) for kind in range(8) for n in range(count)
        ]
        write_lines(
            folder / "train_test_split/classification" / f"{name}.txt", (p for p, _ in rows)
        )
        for path, kind in rows:
            picture(folder / "image" / path, kind)
    (folder / "misc").mkdir()
    savemat(folder / "misc" / "make_model_name.mat", {"model_names": cells})
    for kind, name in enumerate(names):
        web_folder(root / "web_data" / name.strip(), kind)


def cifar(root: Path) -> None:
    folder = root / "cifar-100-binary"
    write_lines(folder / "fine_label_names.txt", [*(f"class_{kind}" for kind in range(12)), ""])
    for name, count in (("train", 10), ("test", TEST)):
        kinds = [*range(12)] * count
        records = (bytes([k % 4, k]) + pixels(k).transpose(2, 0, 1).tobytes() for k in kinds)
        (folder / f"{name}.bin").write_bytes(b"".join(records))


def imagenet(root: Path, wnids: Sequence[str], each: int = 2) -> None:
    """ILSVRC ids run against the sorted WNIDs."""
    folder, devkit = root / "imagenet", root / "imagenet" / "ILSVRC2012_devkit_t12" / "data"
    for kind, wnid in enumerate(wnids):
        picture(folder / "val" / f"ILSVRC2012_val_{kind + 1:08d}.JPEG", kind)
        for number in range(each):
            picture(folder / "train" / wnid / f"{wnid}_{number}.JPEG", kind)
    write_lines(devkit / "ILSVRC2012_validation_ground_truth.txt", range(len(wnids), 0, -1))
    synsets = np.array([*enumerate(wnids[::-1], 1)], [("ILSVRC2012_ID", object), ("WNID", object)])
    savemat(devkit / "meta.mat", {"synsets": synsets[:, None]})


def webvision(root: Path, wnids: Sequence[str]) -> None:
    folder, kinds = root / "webvision", [0, 1, 2, len(wnids) - 1]
    write_lines(folder / "info" / "synsets.txt", (f"{wnid} some, words" for wnid in wnids))
    for site in ("google", "flickr"):
        lines = (f"{site}/q{kind:04d}/{n}.jpg {kind}" for kind in kinds for n in range(WEB))
        write_lines(folder / "info" / f"train_filelist_{site}.txt", lines)
        for kind in kinds:
            web_folder(folder / site / f"q{kind:04d}", kind)


def made_up_splits(root: Path) -> list[str]:
    """Of 12 classes. Returns their WNIDs."""
    parts = {"novel_classes_1": [1, 4, 7], "novel_classes_2": [0, 3, 5, 6, 9, 10]}
    (root / IMAGENET_SPLITS).write_text(json.dumps(parts | {"base_classes": [2, 8, 11]}))
    for trial in range(5):
        rows = [30 * kind + _rng.permutation(30)[:20] for kind in range(12)]
        np.save(root / f"mapped_splits_{trial + 1}.npy", np.array(rows, np.int32))
    for phase, classes in (("val", [5, 0, 3]), ("test", [4, 1, 2, 7, 6, 8])):
        np.save(root / f"places365_novel_classes_{phase}_phase.npy", classes)
    return [f"n{1_440_764 + kind:08d}" for kind in range(12)]


def _phases(root: Path) -> dict[str, list[list[int]]]:
    splits = json.loads((root / IMAGENET_SPLITS).read_text())
    places = (np.load(root / f"places365_novel_classes_{p}_phase.npy") for p in ("val", "test"))
    return {
        "imagenet": [splits["novel_classes_1"], splits["novel_classes_2"]],
        "places365": [own.tolist() for own in places],
    }


def features(root: Path) -> None:
    """Iscen et al.'s files, for the splits in `root`."""
    centres = _rng.normal(size=(1000, WIDTH))

    def save(stem: str, labels: np.ndarray, wrong: float = 0) -> None:
        shown = np.where(_rng.random(len(labels)) < wrong, _rng.permutation(labels), labels)
        rows = (centres[shown] + _rng.normal(0, 0.5, (len(labels), WIDTH))).astype(np.float16)
        for network in ("resnet10", "resnet50pca"):
            np.savez(root / f"{stem.format(network)}.npz", features_all=rows, labels_all=labels)

    mapped = np.hstack([np.load(root / f"mapped_splits_{n + 1}.npy") for n in range(5)])
    # The splits name rows up to 1.28 million. Those that they leave out are of no class.
    train = {"imagenet": np.full(mapped.max() + 1, -1)}
    train["imagenet"][mapped] = np.arange(len(mapped))[:, None]
    for name, phases in _phases(root).items():
        classes = np.concatenate(phases)
        save(f"{name}_train_{{}}", train.get(name, np.tile(classes, 25)))
        save(f"{name}_val_{{}}", np.tile(classes, TEST))
        for phase, own in zip(("val", "test"), phases, strict=True):
            save(f"yfcc_{name}_{{}}_{phase}", np.tile(own, WEB), 0.3)


def low_shot_images(root: Path, wnids: Sequence[str]) -> None:
    """Places365 and both web sets, for the splits in `root`."""
    phases, folder = _phases(root), root / "places"
    for kind in np.concatenate(phases["imagenet"]).tolist():
        web_folder(root / "yfcc_imagenet" / wnids[kind], kind, 3)
    kinds = sorted(np.concatenate(phases["places365"]).tolist())
    names = [f"place_{kind}" + "/outdoor" * (kind % 2) for kind in kinds]
    write_lines(folder / "categories_places365.txt", (f"/p/{n} {k}" for k, n in enumerate(names)))
    train = [(f"/p/{names[kind]}/{n:08d}.jpg", kind) for kind in kinds for n in range(2)]
    val = [(f"Places365_val_{kind:08d}.jpg", kind) for kind in kinds]
    for file, images, rows in (("train_standard", "data_256", train), ("val", "val_256", val)):
        write_lines(folder / f"places365_{file}.txt", (f"{path} {kind}" for path, kind in rows))
        for path, kind in rows:
            picture(folder / images / path.lstrip("/"), kind)
    for kind in kinds:
        web_folder(root / "photos" / str(kind), kind, 3)
    photos = (f"photos/{kind}/{n}.jpg,{names[kind]}" for kind in kinds for n in range(3))
    write_lines(root / "yfcc_places365.csv", ["path,label", *photos])


def write_all(root: Path, splits: Path | None) -> None:
    """`root`/features and `root`/images are the two routes to the low-shot benchmarks."""
    for route in ("features", "images"):
        (root / route).mkdir(parents=True)
        wnids = made_up_splits(root / route)
        if splits:
            shutil.copytree(splits, root / route, dirs_exist_ok=True)
            wnids = [line[:9] for line in (splits / "synsets.txt").read_text().splitlines()]
    features(root / "features")
    low_shot_images(root / "images", wnids)
    imagenet(root / "images", wnids)
    for write in (cub, aircraft, cars, cifar):
        write(root / "features")
    # The first 118 classes are WebVision's novel ones, so this takes some from either end.
    wnids = wnids if splits else [f"n{1_440_764 + kind:08d}" for kind in range(130)]
    imagenet(root / "features", [*wnids[:3], *wnids[-3:]], TRAIN)
    webvision(root / "features", wnids)


def main(
    folder: Path,
    splits: Path | None = None,
    recipe: Annotated[list[str] | None, typer.Option()] = None,
) -> None:
    if not (folder / "features").exists():
        write_all(folder, splits)
    pictures = ["simnoipro/pictures", "simnoipro/imagenet-resnet50", "--only=SimNoiPro"]
    jobs = [("features", [name]) for name in recipe or ("simtrans", "simnoipro")]
    for route, words in jobs if recipe else [*jobs, ("images", pictures)]:
        tiny = ["--backbone=test_resnet"] * words[0].startswith("simtrans")
        where = [f"--data={folder / route}", f"--out={folder / 'out' / route}", "--trials=1"]
        command = [sys.executable, "-m", "weakshot", "reproduce", *words, *where, *SMALL, *tiny]
        subprocess.run(command, check=True)
    print(f"Every run finished. The tables are in {folder / 'out'}.")


if __name__ == "__main__":
    typer.run(main)
