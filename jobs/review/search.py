"""Choosing and ordering the pictures that a page shows."""

from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from weakshot.core.errors import UsageError
from weakshot.core.scoring.review.likeness import look_alike_groups, products, units
from weakshot.data_pipes.threads import available_cores, prefetch_map
from weakshot.jobs.review.beliefs import Beliefs
from weakshot.jobs.review.gallery import ISSUES, Gallery
from weakshot.jobs.review.verdicts import UNSEEN, Review

Shown = Literal[
    "all", "flagged", "mislabeled", "outlier", "ambiguous", "ok", "copies", "reviewed", "changed"
]


@dataclass(frozen=True)
class Query:
    """The filters of a page. A picture must pass all of them."""

    label: str | None = None
    show: Shown = "all"
    low: float = 0
    high: float = 1
    name: str = ""
    """A part of the path of any copy, in any case."""
    group: int | None = None
    """One of the look-alike groups of `label`."""
    like: int | None = None
    """The id of an image. The order is then by likeness to it."""
    order: Literal["worst", "best", "doubtful"] = "worst"


class Search:
    """Answers queries on one gallery. `changed` masks what the last training flagged or cleared."""

    def __init__(self, gallery: Gallery, changed: np.ndarray) -> None:
        self._gallery, self._changed = gallery, changed
        self._clusters = lru_cache(maxsize=32)(self._cluster)

    def rows(self, query: Query, beliefs: Beliefs) -> np.ndarray:
        """Return the pictures that pass the query, in its order."""
        gallery, review, score = self._gallery, beliefs.review, beliefs.score
        passes = self._shown(query.show, beliefs) & (score >= query.low) & (score <= query.high)
        if query.label is not None:
            members = self.members(query.label, review)
            if query.group is not None:
                members = members[self.groups(query.label, review) == query.group]
            passes &= np.bincount(members, minlength=len(gallery)) > 0
        elif not query.name and query.show != "reviewed":
            passes &= review.labels >= 0  # A dropped class is shown only when it is asked for.
        if query.name:
            passes &= self._named(query.name)
        rows = np.flatnonzero(passes)
        if query.like is not None:
            keys = -products(gallery.features, units(gallery.features[gallery.picture(query.like)]))
        else:
            keys = {"worst": score, "best": -score, "doubtful": abs(score - 0.5)}[query.order]
        return rows[keys[rows].argsort()]

    def members(self, label: str, review: Review) -> np.ndarray:
        """Return the pictures that are filed under a class, or under those merged into it."""
        return self._filed_under(self._parts(label, review))

    def groups(self, label: str, review: Review) -> np.ndarray:
        """Return the look-alike group of each of the class's `members`."""
        return self._clusters(self._parts(label, review))

    def _parts(self, label: str, review: Review) -> tuple[int, ...]:
        if (number := self._gallery.numbers.get(label)) is None:
            raise UsageError(f"The run has no class {label!r}.")
        return tuple(sorted({number, *np.flatnonzero(review.fates == number).tolist()}))

    def _filed_under(self, numbers: tuple[int, ...]) -> np.ndarray:
        labels = self._gallery.labels
        ends = (labels.searchsorted(np.array([n, n + 1], labels.dtype)) for n in numbers)
        return np.concatenate([np.arange(*pair) for pair in ends])

    def _cluster(self, numbers: tuple[int, ...]) -> np.ndarray:
        rows = self._filed_under(numbers)
        return look_alike_groups(self._gallery.features[rows]) if len(rows) else rows

    def _shown(self, show: Shown, beliefs: Beliefs) -> np.ndarray:
        match show:
            case "all":
                return np.ones(len(self._gallery), bool)
            case "flagged":
                return beliefs.flagged & beliefs.open
            case "copies":
                return (self._gallery.copies > 1) | self._gallery.withheld
            case "reviewed":
                return beliefs.review.truth != UNSEEN
            case "changed":
                return self._changed
        return (beliefs.issue == ISSUES.index(show)) & beliefs.open

    def _named(self, text: str) -> np.ndarray:
        find = partial(pc.match_substring, pattern=_comparable(pa.array([text]))[0].as_py())
        cores = available_cores()
        found = pa.chunked_array([*prefetch_map(find, self._names, threads=cores, depth=cores)])
        named = np.zeros(len(self._gallery), bool)
        named[self._gallery.picture_of[found.to_numpy()]] = True
        return named

    @cached_property
    def _names(self) -> list[pa.Array]:
        """In pieces, for several threads to search."""
        batches = self._gallery.web.table.select(["source"]).to_batches(1 << 16)
        return [_comparable(batch["source"]) for batch in batches]


def _comparable(names: pa.Array) -> pa.Array:
    """A Mac stores accents apart from their letters, and a keyboard types them joined."""
    is_plain = pc.all(pc.string_is_ascii(names)).as_py()
    return pc.ascii_lower(names) if is_plain else pc.utf8_lower(pc.utf8_normalize(names, "NFKC"))
