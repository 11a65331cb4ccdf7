import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from weakshot.core.scoring.duplicates import SKETCH_BYTES
from weakshot.core.scoring.duplicates.sketches import (
    exact_copies,
    look_alike,
    look_alikes,
    row_digests,
)
from weakshot.data_pipes.images.normalise import normalise
from weakshot.distributed.tasks import duplicates
from weakshot.distributed.tasks.duplicates import StoredImages, find_copies
from weakshot.distributed.workers.base import IN_PROCESS


def packed(images, format="PNG", **options):
    rows = []
    for image in images:
        buffer = io.BytesIO()
        image.save(buffer, format, **options)
        rows.append(normalise(buffer.getvalue(), short_side=256, quality=90))
    return rows


@pytest.fixture
def groups(tmp_path):
    def find(jpegs):
        (file := tmp_path / "shard").write_bytes(b"".join(jpeg.data for jpeg in jpegs))
        lengths = np.array([len(jpeg.data) for jpeg in jpegs])
        spans = np.stack([lengths.cumsum() - lengths, lengths], 1)
        sketches = np.array([[*jpeg.sketch] for jpeg in jpegs], np.uint8)
        images = StoredImages(np.full(len(jpegs), file), spans, sketches, np.arange(len(jpegs)))
        return find_copies(IN_PROCESS, images, np.arange(len(jpegs))).tolist()

    return find


def test_resized_and_reencoded_copies_join_their_originals_and_nothing_else(photo, groups):
    originals = [photo(seed, (320, 240)) for seed in range(40)]
    versions = [
        packed(originals),
        packed(originals, "JPEG", quality=40),
        packed([image.resize((107, 80)) for image in originals], "JPEG"),
        packed([image.resize((500, 500)) for image in originals], "WEBP", method=0),
    ]
    assert groups([jpeg for version in versions for jpeg in version]) == list(range(40)) * 4


def test_the_search_finds_what_comparing_all_pairs_finds():
    rng = np.random.default_rng(0)
    distinct = rng.integers(40, 200, (20_000, SKETCH_BYTES))
    chosen = rng.choice(20_000, 300)
    rows = np.vstack([distinct, distinct[chosen] + rng.integers(-3, 4, (300, SKETCH_BYTES))])
    rows = rows.astype(np.uint8)
    assert all(look_alike(rows[a], rows[20_000 + b]) for b, a in enumerate(chosen))
    assert look_alikes(rows).tolist() == [*range(20_000), *chosen]


def test_a_placeholder_in_many_sizes_is_one_group(photo, groups, monkeypatch):
    images = [photo(0, (200, 150)).resize((100 + n, 75 + n)) for n in range(150)]
    monkeypatch.setattr(duplicates, "TASK_IMAGES", 40)
    assert groups(packed([photo(1), *images, photo(2)], "JPEG")) == [0, *[1] * 150, 151]


def test_plain_pictures_that_differ_in_a_detail_or_in_colour_stay_apart(groups):
    def thing(box, colour):
        image = Image.new("RGB", (256, 256), "white")
        ImageDraw.Draw(image).ellipse(box, colour)
        return image

    images = [
        thing((100, 100, 140, 140), (230, 230, 230)),
        thing((110, 100, 150, 140), (230, 230, 230)),
        thing((60, 60, 200, 200), (200, 60, 60)),
        thing((60, 60, 200, 200), (60, 131, 60)),  # The same grey as the last.
        *(Image.new("RGB", (50, 50), colour) for colour in ("white", "black", "grey") * 6),
    ]
    assert groups(packed(images)) == [0, 1, 2, 3, *[4, 5, 6] * 6]


def test_rows_of_features_are_copies_only_if_equal():
    rows = np.array([[1, 2, 3], [3, 2, 1], [1, 2, 3], [1, 2, 3.002]], np.float16)
    assert exact_copies(row_digests(rows)).tolist() == [0, 1, 0, 3]


def test_small_subjects_on_one_plain_ground_stay_apart(photo, groups):
    images = [Image.new("RGB", (400, 400), "white") for _ in range(60)]
    for seed, image in enumerate(images):
        image.paste(photo(seed, (60, 60)), (170, 170))
    assert groups(packed([*images, images[7]], "JPEG")) == [*range(60), 7]


def exposed(image, rng):
    noisy = np.float32(image) + 3 * rng.standard_normal((image.height, image.width, 3), np.float32)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize(("frames", "size"), [(6, (200, 150)), (22, (800, 600))])
def test_a_fixed_cameras_frames_stay_apart_but_a_repeated_file_is_a_copy(
    photo, groups, frames, size
):
    rng, scene = np.random.default_rng(0), photo(0, size)
    jpegs = packed([exposed(scene, rng) for _ in range(frames)], "JPEG", quality=90)
    assert groups([*jpegs, jpegs[2]]) == [*range(frames), 2]


def test_a_scratch_makes_another_picture(photo, groups):
    part = Image.blend(photo(0, (256, 256)), Image.new("RGB", (256, 256), "white"), 0.5)
    ImageDraw.Draw(scratched := part.copy()).line((90, 100, 120, 125), "black", 2)
    assert groups(packed([part, scratched, part.resize((128, 128))], "JPEG")) == [0, 1, 0]


def test_a_slow_pan_is_no_chain(photo, groups):
    wide = photo(0, (500, 400))
    found = groups(packed([wide.crop((x, 0, x + 256, 256)) for x in range(60)], "JPEG"))
    assert max(frame - leader for frame, leader in enumerate(found)) < 8
