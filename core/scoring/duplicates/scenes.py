"""Telling edits of a held-out image from other pictures of its scene.

A frame with a small animal overlaps an empty frame just as a watermarked copy overlaps its
original. The pair cannot show which it is, but the other pictures that overlap them do.
"""

import numpy as np

from weakshot.core.scoring.duplicates.sketches import joined

OVERLAPS = np.dtype(
    [
        ("image", np.int64),
        ("reference", np.int64),
        ("residual", np.float32),
        ("is_changed", bool),
        ("is_moved", bool),
    ]
)
"""An image and a held-out image that overlap, as rows, and the fields of their `Overlap`."""
MAX_EDITS = 12
"""More pictures than this that overlap may be a scene. Offline augmentation seldom makes more."""
_ONE_LABEL = 0.9  # The share that a single picture's commonest label has, despite web noise.
_RESIDUAL_RATIO = 0.5
"""In a scene, an edit shares its original's grain, so it fits that much better than the next."""


def edits_among(overlaps: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Keep the rows of `overlaps` in which the image is an edit of the reference.

    `overlaps` has the dtype OVERLAPS, and `labels` [N] holds the class number of every image.
    """
    image, reference = overlaps["image"], overlaps["reference"]
    # Where the label differs, the part that differs is the subject, and no watermark.
    subject = overlaps["is_changed"] & ~overlaps["is_moved"] & (labels[image] != labels[reference])
    distinct = ~overlaps["is_changed"] & (
        overlaps["residual"] < _RESIDUAL_RATIO * _next_best(overlaps)
    )
    return overlaps[np.where(_in_a_scene(overlaps, labels), distinct, ~subject)]


def _in_a_scene(overlaps: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Mask the overlaps that belong to a scene, and not to one picture with its edits.

    A scene is a connected set of more than MAX_EDITS pictures that have mixed labels, or are mostly
    unmoved, or make up most of a class.
    """
    sets = joined(len(labels), np.stack([overlaps["image"], overlaps["reference"]], 1))
    sizes, of_pair = np.bincount(sets, minlength=len(labels)), sets[overlaps["image"]]
    pictures = np.flatnonzero(sizes[sets] > MAX_EDITS)
    (owners, classes), counts = np.unique(
        np.stack([sets[pictures], labels[pictures]]), axis=1, return_counts=True
    )
    commonest, share_of_class = np.zeros((2, len(labels)))
    np.maximum.at(commonest, owners, counts)
    np.maximum.at(share_of_class, owners, counts / np.bincount(labels)[classes])
    moved = np.bincount(of_pair, overlaps["is_moved"] - 0.5, len(labels)) > 0
    scenes = (commonest < _ONE_LABEL * sizes) | ~moved | (share_of_class > 0.5)
    return (scenes & (sizes > MAX_EDITS))[of_pair]


def _next_best(overlaps: np.ndarray) -> np.ndarray:
    """The least residual among the image's other overlaps or, with none, the reference's."""
    of_image, of_reference = (
        _least_of_others(overlaps[side], overlaps["residual"]) for side in ("image", "reference")
    )
    return np.where(np.isinf(of_image), of_reference, of_image)


def _least_of_others(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each row, the least value of the other rows with its key. Infinite if there are none."""
    order = np.lexsort((values, keys))
    keys, ranked = np.append(keys[order], -1), np.append(values[order], np.inf)
    firsts = np.searchsorted(keys[:-1], keys[:-1])
    others = firsts + (firsts == np.arange(len(order)))
    minimum = np.empty(len(order))
    minimum[order] = np.where(keys[others] == keys[:-1], ranked[others], np.inf)
    return minimum
