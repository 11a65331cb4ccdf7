"""What images and their features have in common: an id, a source and a label for each sample."""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

IDENTITY = ["id", "source", "label"]


def sample_id(*parts: str | bytes) -> int:
    """Hash `parts` to a non-negative int64.

    An id depends on its sample alone, so adding images to a source leaves the others' unchanged.
    """
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        # The length keeps ("ab", "c") apart from ("a", "bc").
        digest.update(len(data).to_bytes(8))
        digest.update(data)
    return int.from_bytes(digest.digest()[:8]) >> 1


def repeated_id(earlier: int) -> int:
    """The id of a sample's next occurrence, when several sources hold it."""
    return sample_id("again", str(earlier))


@dataclass(frozen=True)
class Samples:
    """A table with a row for each sample. Manifests and feature stores build on it."""

    table: pa.Table
    """Holds at least the IDENTITY columns."""

    def __len__(self) -> int:
        return self.table.num_rows

    def column(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy()

    @cached_property
    def classes(self) -> list[str]:
        """The distinct labels, sorted."""
        return sorted(pc.unique(self.table["label"]).to_pylist())

    def class_counts(self) -> Counter[str]:
        counted = pc.value_counts(self.table["label"]).to_pylist()
        return Counter({row["values"]: row["counts"] for row in counted})

    def labels(self, classes: Sequence[str]) -> np.ndarray:
        """Return each sample's index in `classes` as int64 [N], with -1 for any other label."""
        known = pa.array(classes, self.table["label"].type)
        return pc.index_in(self.table["label"], known).fill_null(-1).to_numpy().astype(np.int64)

    def equals(self, name: str, value: str) -> np.ndarray:
        """Return a mask [N] of the samples with that text in a column, making no Python strings."""
        return pc.equal(self.table[name], value).to_numpy()

    def among(self, ids: np.ndarray) -> np.ndarray:
        """Return a mask [N] of the samples whose id is in `ids`."""
        return np.isin(self.column("id"), ids)

    def rows_of(self, other: "Samples") -> np.ndarray:
        """Return the row in this table of each of `other`'s samples, joined on id."""
        ids = other.column("id")
        # Tables of millions of rows mostly are in one order already, and a join takes a gigabyte.
        if len(ids) == len(self) and np.array_equal(ids, self.column("id")):
            return np.arange(len(ids))
        return self.rows_at(ids)

    def rows_at(self, ids: Collection[int]) -> np.ndarray:
        """Return the row of each id. All of them must be in the table."""
        if not len(ids):
            return np.empty(0, np.int64)
        rows = pc.index_in(pa.array(ids, pa.int64()), self.table["id"].combine_chunks())
        assert rows.null_count == 0
        return rows.to_numpy().astype(np.int64)


def with_column(table: pa.Table, name: str, values: np.ndarray | pa.Array) -> pa.Table:
    """Return the table with its existing column `name` replaced."""
    return table.set_column(table.schema.get_field_index(name), name, [values])


def with_labels(table: pa.Table, renames: Mapping[str, str]) -> pa.Table:
    """Return the table with its labels renamed. Those not in `renames` stay as they are."""
    coded = table["label"].combine_chunks().dictionary_encode()
    names = [renames.get(name, name) for name in coded.dictionary.to_pylist()]
    return with_column(table, "label", pa.array(names, pa.large_string()).take(coded.indices))


def with_distinct_ids(table: pa.Table) -> pa.Table:
    """Give a sample that is in several sources a new id each time it recurs."""
    ids = table["id"].to_numpy().copy()
    while len(firsts := np.unique(ids, return_index=True)[1]) < len(ids):
        repeats = np.setdiff1d(np.arange(len(ids)), firsts)
        ids[repeats] = [repeated_id(value) for value in ids[repeats]]
    return with_column(table, "id", ids)


class Skipped(NamedTuple):
    """An input that is left out, with the reason that the user is shown."""

    source: str
    reason: str
