"""The demo's data: two-digit numbers, set from scikit-learn's handwritten digits.

The digits are the UCI Optical Recognition of Handwritten Digits (Alpaydin and Kaynak, CC BY 4.0).
Pairing them gives enough classes for similarity to transfer from base to novel ones.
"""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from weakshot.core.rng import generator
from weakshot.data_pipes.storage.files import replacing

SIZE = 32
NOVEL, BASE = 10, 40
PER_CLASS = {"web": 60, "base": 30, "test": 50, "clean": 5}
FLIPS, OUTLIERS = 0.25, 0.25


def write_digits(folder: Path) -> set[str]:
    """Write web/, base/, test/ and clean/, and return the web images whose label is wrong.

    A flip shows another novel number, and an outlier one that is in no set. Test images are set
    from digits that no training image uses.
    """
    rng, digits = generator(0, "digits"), load_digits()
    for_test = np.arange(len(digits.target)) % 4 == 0
    novel, base, unused = np.split(rng.permutation(100), [NOVEL, NOVEL + BASE])
    wrong = set()
    for role, numbers in (("web", novel), ("base", base), ("test", novel), ("clean", novel)):
        pool = for_test if role == "test" else ~for_test
        for number in numbers:
            (folder / role / f"{number:02d}").mkdir(parents=True, exist_ok=True)
            for index in range(PER_CLASS[role]):
                source, shown, chance = f"{number:02d}/{index:03d}.png", number, rng.random()
                if role == "web" and chance < FLIPS + OUTLIERS:
                    shown = rng.choice(novel[novel != number] if chance < FLIPS else unused)
                    wrong.add(source)
                rows = [
                    rng.choice(np.flatnonzero(pool & (digits.target == d)))
                    for d in divmod(shown, 10)
                ]
                path = folder / role / source
                if not path.exists():  # Untouched, its stages are reused.
                    ink = np.pad(np.hstack(digits.images[rows]), ((1, 1), (1, 1)))
                    image = Image.fromarray((255 - ink * 255 / 16).astype(np.uint8))
                    with replacing(path) as scratch:
                        image.resize((SIZE, SIZE), Image.Resampling.BICUBIC).save(scratch, "PNG")
    return wrong
