import io
from itertools import combinations

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

from weakshot.benchmarks.quality.edits import EDITS
from weakshot.core.scoring.duplicates import candidates
from weakshot.core.scoring.duplicates.edits import overlap
from weakshot.core.scoring.duplicates.placement import best_placements
from weakshot.data_pipes.images.normalise import normalise


def overlap_of(*images):
    packed = []
    for image in images:
        image.save(buffer := io.BytesIO(), "JPEG", quality=85)
        packed.append(normalise(buffer.getvalue(), short_side=256, quality=90))
    grey = (np.frombuffer(jpeg.sketch, np.uint8)[:256].reshape(1, 16, 16) for jpeg in packed)
    (start,) = best_placements(*grey)
    return overlap(*(Image.open(io.BytesIO(jpeg.data)) for jpeg in packed), start)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_overlaps_its_original_both_ways_and_no_other_photo(photo, edit):
    for seed in range(3):
        original, stranger = photo(seed, (128, 112)), photo(seed + 9, (128, 112))
        edited = EDITS[edit](original)
        assert overlap_of(edited, original) is not None
        assert overlap_of(original, edited) is not None
        assert overlap_of(edited, stranger) is None


def test_two_drawings_of_one_shape_do_not_overlap():
    def message(*points):
        image = Image.new("RGB", (200, 200), "white")
        ImageDraw.Draw(image).line(points, "black", 6, "curve")
        return image

    first = message((60, 60), (80, 105), (100, 140), (118, 100), (140, 55))
    assert overlap_of(first, message((62, 58), (76, 100), (96, 142), (122, 104), (138, 60))) is None
    assert overlap_of(first, first.crop((8, 8, 196, 190))) is not None


def test_the_inverted_file_finds_near_rows_though_it_reads_few_cells(monkeypatch):
    monkeypatch.setattr(candidates, "CELL_ROWS", 32)
    references = torch.nn.functional.normalize(torch.randn(4000, 24))
    queries = torch.nn.functional.normalize(references[:300] + 0.03 * torch.randn(300, 24))
    assert candidates.InvertedFile(references).nearest(queries, 2)[:, 0].tolist() == [*range(300)]


def test_tiny_handwritten_digits_do_not_overlap():
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    ink = np.pad(digits.images[digits.target == 0][:40], ((0, 0), (1, 1), (1, 1)))
    images = [Image.fromarray((255 - one * 15.9).astype(np.uint8)).resize((32, 32)) for one in ink]
    assert sum(overlap_of(a, b) is not None for a, b in combinations(images[:20], 2)) <= 1
    assert overlap_of(ImageOps.mirror(images[0]), images[0]) is not None
