"""A finished run's images, features and scores, as the review app holds them."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from weakshot.core.errors import UsageError
from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.cache import local_copy
from weakshot.data_pipes.storage.files import read_table
from weakshot.data_pipes.storage.locations import Location, is_url, locate, read_range
from weakshot.data_pipes.storage.store import Artifact
from weakshot.jobs.inputs.kept_verdicts import thumbnail_text
from weakshot.jobs.output import gallery_files as files

ISSUES = ("ok", "mislabeled", "outlier", "ambiguous", "duplicate")
OK, MISLABELED, OUTLIER, AMBIGUOUS, DUPLICATE = range(len(ISSUES))
NO_CLASS = -1


class Shelf(Samples):
    """A table of images that can be found by id."""

    def row_of(self, key: int) -> int | None:
        order, ids = self._by_id
        at = int(ids.searchsorted(key))
        return int(order[at]) if at < len(ids) and ids[at] == key else None

    def cell(self, name: str, row: int) -> Any:
        return self.table[name][int(row)].as_py()

    @cached_property
    def _by_id(self) -> tuple[np.ndarray, np.ndarray]:
        order = self.column("id").argsort()
        return order, self.column("id")[order]


class Gallery:
    """The web images of a run. Copies within a class are one *picture*, and share a verdict.

    Pictures are numbered by their rows in `web`, where they come first, sorted by class. Arrays of
    length P have an entry for each.

    Attributes:
        web: A row for each web file.
        clean: A row for each verified image, if the run had any.
        classes: The names to which all class numbers refer.
        features: int8 [P, D].
        labels: The given classes [P].
        score, weight, issue, suggested: The run's own results [P].
        is_calibrated: Whether `score` is a probability.
    """

    def __init__(self, stored: Artifact, root: Location, scores: Location) -> None:
        """Read the gallery from the store at `root`, and join the run's `scores` to it."""
        self._shards, self._root = stored.facts["shards"], root
        self.classes: list[str] = stored.facts["classes"]
        self.numbers = {name: number for number, name in enumerate(self.classes)}
        self._shelves = {
            n: Shelf(read_table(stored.path / n).combine_chunks()) for n in self._shards
        }
        self.web, self.clean = self._shelves[files.WEB], self._shelves.get(files.CLEAN)
        self.features: np.ndarray = np.asarray(
            np.load(local_copy(stored.path / files.FEATURES), "r")
        )
        count = len(self.features)
        self.ids, self.picture_of = self.web.column("id")[:count], self.web.column("picture")
        self.labels = self.web.labels(self.classes)[:count].astype(np.int32)
        self.copies = np.bincount(self.picture_of)
        self.withheld = self.web.column("withheld")[:count]

        wanted = ("id", "score", "weight", "issue", "suggested_label")
        table = read_table(scores, wanted)
        rows = pc.index_in(pa.array(self.ids), table["id"].combine_chunks())
        if rows.null_count or table.num_rows != len(self.web):
            raise UsageError(
                f"The web images have changed since {scores.parent} was run. Repeat the run, and "
                "then review it."
            )
        order, self.is_calibrated = rows.to_numpy(), "issue" in table.column_names
        self.score, self.weight = (table[name].to_numpy()[order] for name in ("score", "weight"))
        self.suggested = _numbered(table, "suggested_label", self.classes, NO_CLASS)[order]
        self.issue = _numbered(table, "issue", ISSUES, OK)[order].astype(np.int8)
        if not self.is_calibrated:
            self.issue[self.score < 0.5] = OUTLIER

    def __len__(self) -> int:
        return len(self.features)

    def picture(self, key: int) -> int:
        """Return the picture of the web file with this id."""
        if (row := self.web.row_of(key)) is None:
            raise UsageError("The run has no such image. Reload the page.")
        return int(self.picture_of[row])

    def thumbnail_of(self, key: int) -> str:
        row = self.web.row_of(key)
        assert row is not None
        return thumbnail_text(self.web.cell("thumbnail", row))

    def jpeg(self, key: int) -> bytes | None:
        """Read the web or clean image with this id, as it was packed. Nothing else is ever read."""
        for name, shelf in self._shelves.items():
            if (row := shelf.row_of(key)) is not None:
                shard = self._shards[name][shelf.cell("shard", row)]
                is_outside = shard.startswith("/") or is_url(shard)
                file = locate(shard) if is_outside else self._root / shard
                return read_range(file, shelf.cell("offset", row), shelf.cell("length", row))
        return None


def _numbered(table: pa.Table, column: str, names: Any, missing: int) -> np.ndarray:
    if column not in table.column_names:
        return np.full(table.num_rows, missing, np.int32)
    numbers = pc.index_in(table[column].cast(pa.large_string()), pa.array(names, pa.large_string()))
    return numbers.fill_null(missing).to_numpy()
