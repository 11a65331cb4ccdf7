import io

import numpy as np
from PIL import Image, ImageDraw

from weakshot.core.duplicates import (
    SKETCH_BYTES,
    are_copies,
    exact_copies,
    near_copies,
    row_digests,
)
from weakshot.data_pipes.images import normalise


def sketches(images, format="PNG", **options):
    rows = []
    for image in images:
        buffer = io.BytesIO()
        image.save(buffer, format, **options)
        rows.append(normalise(buffer.getvalue(), short_side=256, quality=90).sketch)
    return np.frombuffer(bytearray().join(rows), np.uint8).reshape(-1, SKETCH_BYTES)


def test_resized_and_reencoded_copies_join_their_originals_and_nothing_else(photo):
    originals = [photo(seed, (320, 240)) for seed in range(40)]
    versions = [
        sketches(originals),
        sketches(originals, "JPEG", quality=40),
        sketches([image.resize((107, 80)) for image in originals], "JPEG"),
        sketches([image.resize((500, 500)) for image in originals], "WEBP", method=0),
    ]
    assert near_copies(np.concatenate(versions)).tolist() == list(range(40)) * 4


def test_the_search_finds_what_comparing_all_pairs_finds():
    rng = np.random.default_rng(0)
    distinct = rng.integers(40, 200, (20_000, SKETCH_BYTES))
    chosen = rng.choice(20_000, 300)
    rows = np.vstack([distinct, distinct[chosen] + rng.integers(-3, 4, (300, SKETCH_BYTES))])
    rows = rows.astype(np.uint8)
    assert all(are_copies(rows[a], rows[20_000 + b]) for b, a in enumerate(chosen))
    assert near_copies(rows).tolist() == [*range(20_000), *chosen]


def test_a_placeholder_in_many_sizes_is_one_group(photo):
    images = [photo(0, (200, 150)).resize((100 + n, 75 + n)) for n in range(150)]
    groups = near_copies(sketches([photo(1), *images, photo(2)], "JPEG"))
    assert groups.tolist() == [0, *[1] * 150, 151]


def test_plain_pictures_that_differ_in_a_detail_or_in_colour_stay_apart():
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
    assert near_copies(sketches(images)).tolist() == [0, 1, 2, 3, *[4, 5, 6] * 6]


def test_rows_of_features_are_copies_only_if_equal():
    rows = np.array([[1, 2, 3], [3, 2, 1], [1, 2, 3], [1, 2, 3.002]], np.float16)
    assert exact_copies(row_digests(rows)).tolist() == [0, 1, 0, 3]


def test_small_subjects_on_one_plain_ground_stay_apart(photo):
    images = [Image.new("RGB", (400, 400), "white") for _ in range(60)]
    for seed, image in enumerate(images):
        image.paste(photo(seed, (60, 60)), (170, 170))
    assert near_copies(sketches([*images, images[7]], "JPEG")).tolist() == [*range(60), 7]
