"""Finding the images whose sketches look alike, in time N log N.

A sketch's code is the signs of random projections of its gradients. Copies' codes differ in a few
bits, and strangers' in half. Each of several passes sorts the codes by other bits, and compares
each sketch with the next few.
"""

from collections.abc import Iterable

import numpy as np
import torch
from numba import njit

from weakshot.core.rng import generator
from weakshot.core.scoring.duplicates import SKETCH_BYTES, SKETCH_SIDE

_GREY = SKETCH_SIDE**2
_CODE_BITS = 256
PASSES = 24  # Each sort by other bits is another chance for two copies to land side by side.
_WINDOW = 4  # How many of the following sketches each one is compared with in a pass.
_MAX_CODE_BITS = 64
"""Codes that differ in more bits are not compared further."""
_CHUNK_ROWS = 16_384

# Two sketches look alike within all of these, in levels out of 255.
_MAX_PIXEL = 20
_MAX_RMS = 5.0
_MAX_COLOUR = 4
_MAX_DETAIL = 0.2
"""The gradients' difference as a share of the gradients, so plain images must agree closely."""
_ROUNDING = 0.5  # The squared error a pixel that is forgiven, since sketches hold whole levels.
_ENOUGH_GRADIENTS = 48  # With detail in fewer gradients than this, the tolerance shrinks.


def look_alikes(sketches: np.ndarray, passes: Iterable[int] = range(PASSES)) -> np.ndarray:
    """Group sketches [N, SKETCH_BYTES], and return the first row of each row's set, [N].

    A set is linked by chains of look-alikes, so it only says which images are worth comparing. The
    `passes` may be split among workers, and their sets merged with `joined`.
    """
    # Blank images share one code whatever their colour, so equal sketches are joined first.
    codes, groups = _codes(sketches), exact_copies(row_digests(sketches))
    for turn in passes:
        chosen = generator(0, "code bytes", turn).choice(codes.shape[1], 8, replace=False)
        order = np.argsort(
            np.ascontiguousarray(codes[:, chosen]).view(np.uint64)[:, 0], kind="stable"
        )
        _join_neighbours(order, codes[order].view(np.uint64), sketches, groups)
    return _roots(groups)


def joined(count: int, links: np.ndarray) -> np.ndarray:
    """Find the connected components of `count` rows under links [L, 2], by union-find.

    Returns the lowest row of each row's component, [count].
    """
    groups = np.arange(count)
    _join_links(np.ascontiguousarray(links, np.int64), groups)
    return _roots(groups)


def exact_copies(digests: np.ndarray) -> np.ndarray:
    """Digests [N] -> for each row, the first row with its digest."""
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    return firsts[groups]


def row_digests(rows: np.ndarray) -> np.ndarray:
    """Hash rows [N, D] to uint64 [N]. A row must hold an even number of bytes."""
    words = rows.view(np.uint16)
    return _weighted_sums(
        words, generator(0, "digests").integers(0, 2**64, words.shape[1], np.uint64)
    )


def _codes(sketches: np.ndarray) -> np.ndarray:
    pixels = np.eye(_GREY).reshape(_GREY, SKETCH_SIDE, SKETCH_SIDE)
    gradients = np.hstack([np.diff(pixels, axis=axis).reshape(_GREY, -1) for axis in (1, 2)])
    # Whole numbers keep the products exact, so every machine finds the same groups.
    signs = generator(0, "code").choice([-1, 1], (gradients.shape[1], _CODE_BITS))
    weights = torch.from_numpy(gradients @ signs).float()
    codes = np.empty((len(sketches), _CODE_BITS // 8), np.uint8)
    for first in range(0, len(sketches), _CHUNK_ROWS):
        grey = torch.from_numpy(sketches[first : first + _CHUNK_ROWS, :_GREY].astype(np.float32))
        codes[first : first + _CHUNK_ROWS] = np.packbits((grey @ weights > 0).numpy(), axis=1)
    return codes


@njit(cache=True)
def _join_neighbours(
    order: np.ndarray, codes: np.ndarray, sketches: np.ndarray, groups: np.ndarray
) -> None:
    for position in range(len(order)):
        for other in range(position + 1, min(position + 1 + _WINDOW, len(order))):
            bits = 0
            for word in range(codes.shape[1]):
                bits += _count_bits(codes[position, word] ^ codes[other, word])
            if bits <= _MAX_CODE_BITS:
                a, b = _root(groups, order[position]), _root(groups, order[other])
                if a != b and look_alike(sketches[order[position]], sketches[order[other]]):
                    groups[max(a, b)] = min(a, b)


@njit(cache=True)
def _join_links(links: np.ndarray, groups: np.ndarray) -> None:
    for link in range(len(links)):
        a, b = _root(groups, links[link, 0]), _root(groups, links[link, 1])
        groups[max(a, b)] = min(a, b)


@njit(cache=True)
def look_alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two sketches [SKETCH_BYTES] agree in their pixels, colours and gradients."""
    squares = detail = fourths = error = np.int64(0)
    for at in range(SKETCH_BYTES):
        gap = np.int64(a[at]) - np.int64(b[at])
        if abs(gap) > (_MAX_PIXEL if at < _GREY else _MAX_COLOUR):
            return False
        squares += gap * gap
    for at in range(_GREY):
        for step in (1, SKETCH_SIDE):
            if at + step < _GREY and (step > 1 or (at + 1) % SKETCH_SIDE):
                of_a = np.int64(a[at + step]) - np.int64(a[at])
                of_b = np.int64(b[at + step]) - np.int64(b[at])
                detail += of_a * of_b
                fourths += (of_a * of_b) ** 2
                error += (of_a - of_b) ** 2
    # A small subject on a plain background has few gradients, which strangers match by chance.
    # detail² / fourths estimates how many gradients the shared detail is spread over.
    spread = min(1.0, (float(detail) ** 2 + 1) / (fourths + 1) / _ENOUGH_GRADIENTS)
    allowed = (_MAX_DETAIL * spread**2) ** 2 * detail + _ROUNDING * _GREY * spread**2
    return bool(squares <= _MAX_RMS**2 * _GREY and error <= allowed)


@njit(cache=True)
def _count_bits(word: np.uint64) -> int:
    count = 0
    while word:  # LLVM turns this loop into one instruction.
        word &= word - np.uint64(1)
        count += 1
    return count


@njit(cache=True)
def _root(groups: np.ndarray, row: int) -> int:
    while groups[row] != row:
        groups[row] = groups[groups[row]]
        row = groups[row]
    return row


@njit(cache=True)
def _roots(groups: np.ndarray) -> np.ndarray:
    for row in range(len(groups)):  # A parent always comes before its child.
        groups[row] = groups[groups[row]]
    return groups


@njit(cache=True)
def _weighted_sums(rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(rows), np.uint64)
    for row in range(len(rows)):
        total = np.uint64(0)
        for column in range(len(keys)):
            total += np.uint64(rows[row, column]) * keys[column]
        sums[row] = total
    return sums
