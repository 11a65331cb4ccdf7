"""How many edited copies of test images a default run keeps out of training, and at what cost."""

from collections import Counter
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

import weakshot
from weakshot.benchmarks.harness.measure import print_machine
from weakshot.benchmarks.harness.tables import print_table
from weakshot.data_pipes.storage.files import read_table


def _share(image: Image.Image, share: float) -> int:
    return max(1, round(share * min(image.size)))


def _captioned(image: Image.Image) -> Image.Image:
    marked, size = image.copy(), _share(image, 0.1)
    ImageDraw.Draw(marked).text(
        (2, image.height - 2 * size), "(c) example", "white", font_size=size
    )
    return marked


def _brightened(image: Image.Image) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(1.25)


EDITS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "Mirrored": ImageOps.mirror,
    "3% cropped from each side": lambda image: ImageOps.crop(image, _share(image, 0.03)),
    "15% cropped from each side": lambda image: ImageOps.crop(image, _share(image, 0.15)),
    "Framed": lambda image: ImageOps.expand(image, _share(image, 0.05), "white"),
    "Brightened by 25%": _brightened,
    "Watermarked": _captioned,
    "Grey": ImageOps.grayscale,
    "Blurred": lambda image: image.filter(ImageFilter.GaussianBlur(0.01 * min(image.size))),
    "Turned by 3°": lambda image: image.rotate(3, Image.Resampling.BILINEAR),
    "Turned by 90°": lambda image: image.rotate(90, expand=True),
    "Mirrored, cropped, brightened and watermarked": lambda image: _captioned(
        _brightened(ImageOps.crop(ImageOps.mirror(image), _share(image, 0.05)))
    ),
}


def main(
    task: Path,
    out: Annotated[Path, typer.Option(help="For the copies and the run.")],
    each: Annotated[int, typer.Option(help="Copies of each kind.")] = 30,
    backbone: str | None = None,
    image_size: int | None = None,
) -> None:
    """Plant edits of the task's test images among its web images, and count those kept out."""
    files, kinds = sorted(task.glob("test/*/*")), {}
    chosen = np.random.default_rng(0).permutation(len(files))[: each * len(EDITS)]
    for at, kind in zip(chosen, cycle(EDITS)):
        kinds[source := f"{files[at].parent.name}/edited-{at}.jpg"] = kind
        (copy := out / "copies" / source).parent.mkdir(parents=True, exist_ok=True)
        if not copy.exists():
            EDITS[kind](Image.open(files[at]).convert("RGB")).save(copy, quality=85)
    web, test = [task / "web", out / "copies"], task / "test"
    run = weakshot.run(
        web=web, test=test, out=out / "run", backbone=backbone, image_size=image_size
    )
    rows = read_table(run.out / "scores.parquet").to_pylist()
    planted = Counter(kinds.values())
    found = Counter(
        kinds.get(r["source"]) for r in rows if r["duplicate_group"] and not r["weight"]
    )
    print_machine()
    print_table(["Edit", "Kept out"], [[k, f"{found[k]} of {n}"] for k, n in planted.items()])
    seconds = {title: stage["seconds"] for title, stage in run.metrics["stages"].items()}
    search = sum(seconds[title] for title in seconds if title.startswith("find "))
    others = run.metrics["duplicates"]["test_copies"] - sum(found[kind] for kind in planted)
    print(f"The search took {search:.0f} s of {sum(seconds.values()):.0f} s.")
    print(f"It also kept out {others} of the task's own web images. See duplicates.csv.")
