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
    """63 bits that depend on the sample alone, so additions to its source leave them unchanged."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8))
        digest.update(data)
    return int.from_bytes(digest.digest()[:8]) >> 1


def repeated_id(earlier: int) -> int:
    """The id of a sample's next occurrence, when several sources hold it."""
    return sample_id("again", str(earlier))


@dataclass(frozen=True)
class Samples:
    table: pa.Table
    """Holds at least the IDENTITY columns."""

    def __len__(self) -> int:
        return self.table.num_rows

    def column(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy()

    @cached_property
    def classes(self) -> list[str]:
        return sorted(pc.unique(self.table["label"]).to_pylist())

    def class_counts(self) -> Counter[str]:
        counted = pc.value_counts(self.table["label"]).to_pylist()
        return Counter({row["values"]: row["counts"] for row in counted})

    def labels(self, classes: Sequence[str]) -> np.ndarray:
        """Each sample's index in `classes`, or -1."""
        known = pa.array(classes, self.table["label"].type)
        return pc.index_in(self.table["label"], known).fill_null(-1).to_numpy().astype(np.int64)

    def among(self, ids: np.ndarray) -> np.ndarray:
        """Whether each sample has one of the ids."""
        return np.isin(self.column("id"), ids)

    def rows_of(self, other: "Samples") -> np.ndarray:
        """Where each of `other`'s samples lies here, joined on id."""
        return self.rows_at(other.column("id"))

    def rows_at(self, ids: Collection[int]) -> np.ndarray:
        """The row of each id."""
        rows = pc.index_in(pa.array(ids, pa.int64()), self.table["id"].combine_chunks())
        assert rows.null_count == 0
        return rows.to_numpy().astype(np.int64)


def with_column(table: pa.Table, name: str, values: np.ndarray | pa.Array) -> pa.Table:
    return table.set_column(table.schema.get_field_index(name), name, [values])


def with_labels(table: pa.Table, renames: Mapping[str, str]) -> pa.Table:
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
    source: str
    reason: str
