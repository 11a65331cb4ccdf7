"""Made-up photos, so that no benchmark needs a download."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from weakshot.data_pipes.ahead import map_ahead
from weakshot.data_pipes.cores import available_cores
from weakshot.data_pipes.crew import Crew
from weakshot.data_pipes.manifest import Manifest, open_pack
from weakshot.data_pipes.pack import Form, pack
from weakshot.data_pipes.sources.folders import list_folder

CLASSES, QUALITY = 10, 90
_TEXTURE = 512


def photo(seed: int, size: tuple[int, int]) -> Image.Image:
    """Detail at every scale, and about as many bytes a pixel in a JPEG as a real photo has."""
    rng = np.random.default_rng(seed)
    colours = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize(size, 2)
    frequency = np.hypot(np.fft.fftfreq(_TEXTURE)[:, None], np.fft.rfftfreq(_TEXTURE))
    phases = np.exp(2j * np.pi * rng.random(frequency.shape))
    texture = np.fft.irfft2(phases / (frequency + 0.01) ** 1.4)
    grey = (128 + 64 * texture / texture.std()).clip(0, 255).astype(np.uint8)
    tiled = np.tile(grey, [-(-side // _TEXTURE) for side in size[::-1]])[: size[1], : size[0]]
    return Image.blend(colours, Image.fromarray(tiled).convert("RGB"), 0.5)


def write_photos(folder: Path, kinds: Sequence[tuple[int, int, str]], count: int) -> list[Path]:
    """A photo of each (width, height, suffix) in folders by class, then links up to `count`."""
    files = [
        folder / str(number % CLASSES) / f"{number:06}.{kinds[number % len(kinds)][2]}"
        for number in range(count)
    ]
    for file in files[:CLASSES]:
        file.parent.mkdir(parents=True)

    def write(number: int) -> None:
        photo(number, kinds[number][:2]).save(files[number], quality=QUALITY, compress_level=1)

    list(map_ahead(write, range(len(kinds)), threads=available_cores(), depth=64))
    for number in range(len(kinds), count):
        os.link(files[number % len(kinds)], files[number])
    return files


def scrape_kinds(count: int, longest: int) -> list[tuple[int, int, str]]:
    """Long sides are log-normal about 640 px, from 80 to `longest`. Three in ten are PNGs."""
    rng = np.random.default_rng(0)
    sides = np.clip(640 * rng.lognormal(0, 0.9, count), 80, longest).astype(int)
    sides[[5, 6]] = 80, longest
    return [
        (side, side * 3 // 4, "png" if number % 10 < 3 else "jpg")
        for number, side in enumerate(sides.tolist())
    ]


def packed(source: Path, out: Path, short_side: int) -> Manifest:
    pack(list_folder(source), out, Form(short_side, QUALITY), Crew())
    return open_pack(out)
