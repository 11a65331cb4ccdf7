"""Seeded draws within classes, and label flips."""

from collections.abc import Mapping, Sequence

import numpy as np

from weakshot.core.errors import UsageError, some
from weakshot.jobs.inputs.class_names import spellings


def class_ranks(labels: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return each row's rank [N] within its class, by rising `draws` [N].

    With random draws, the ranks below k are a sample of k a class, and smaller samples nest in it.
    """
    order, ranks = np.lexsort((draws, labels)), np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def group_numbers(classes: Sequence[str], groups: Mapping[str, str] | None) -> np.ndarray:
    """Return the number [C] of each class's superclass. Without `groups`, all share one."""
    if groups is None:
        return np.zeros(len(classes), np.int64)
    found = {name: spellings(name, groups) for name in classes}
    if lost := [name for name, matches in found.items() if len(matches) != 1]:
        raise UsageError(f"The groups must have one row for each class, and lack {some(lost)}.")
    return np.unique([groups[matches[0]] for matches in found.values()], return_inverse=True)[1]


def flipped(
    labels: np.ndarray,
    groups: np.ndarray,
    share: float,
    rng: np.random.Generator,
    *,
    circular: bool,
) -> np.ndarray:
    """Return `labels` [N] with a `share` of each class moved to another class of its group.

    `groups` [C] comes from `group_numbers`. The new class is the next one if `circular`, and
    otherwise a random one.
    """
    ranks, given = class_ranks(labels, rng.random(len(labels))), labels.copy()
    for number, group in enumerate(groups):
        mates = np.flatnonzero(groups == group)
        if share and len(mates) < 2:
            raise UsageError("A group has one novel class only, so its labels cannot flip.")
        members = labels == number
        moved = members & (ranks < round(share * members.sum()))
        steps = 1 if circular else rng.integers(1, max(2, len(mates)), moved.sum())
        given[moved] = mates[(np.searchsorted(mates, number) + steps) % len(mates)]
    return given
