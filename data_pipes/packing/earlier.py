"""Taking images from a source's earlier pack, so that only new and changed files are decoded.

Files are matched by a hash of their bytes. Names, sizes and times would miss a moved file, and
could mistake one file for another.
"""

import logging
import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from weakshot.core.errors import UsageError
from weakshot.data_pipes.images.normalise import Jpeg
from weakshot.data_pipes.manifest import PACK_MARKER, PACK_VERSION
from weakshot.data_pipes.samples import sample_id
from weakshot.data_pipes.storage.cache import open_whole
from weakshot.data_pipes.storage.files import read_json
from weakshot.data_pipes.storage.locations import Location, read_range

logger = logging.getLogger(__name__)

_COLUMNS = ["shard", "offset", "length", "content", "width", "height", "sketch"]
_OPEN_GROUPS = 8
"""Files that kept their names come in the earlier order, so few row groups are in use at once."""
_DAMAGE = (FileNotFoundError, UsageError, pa.ArrowException, KeyError)
_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class EarlierPack:
    """A pack that may have been damaged or deleted since, which only costs time."""

    folder: Location

    def find(self, original: int, data: bytes) -> Jpeg | None:
        """Return what was packed of the file with these bytes and their hash, if anything was."""
        try:
            with _one_at_a_time:
                index = _index(self.folder)
                row = index and index.row(original)
            if not row:
                return None
            if row["content"] != original:  # Otherwise the file was stored as it is.
                data = read_range(row["shard"], row["offset"], row["length"])
                if sample_id(data) != row["content"]:
                    return None
        except _DAMAGE:
            return None
        return Jpeg(data, row["width"], row["height"], row["sketch"])


class _Index:
    """Holds only the hashes, 16 bytes an image, and reads the rest of a row when it is found."""

    def __init__(self, folder: Location) -> None:
        shards = read_json(folder / PACK_MARKER, PACK_VERSION)["shards"]
        self._paths = [folder / shard["name"] for shard in shards]
        file = pq.ParquetFile(open_whole(folder / "manifest.parquet"))
        originals = file.read(["original"])["original"].to_numpy()
        self._rows = np.argsort(originals)
        self._sorted = originals[self._rows]
        sizes = [file.metadata.row_group(at).num_rows for at in range(file.num_row_groups)]
        self._starts = np.cumsum([0, *sizes])
        self._group = lru_cache(_OPEN_GROUPS)(lambda at: file.read_row_group(at, _COLUMNS))

    def row(self, original: int) -> dict[str, Any] | None:
        at = self._sorted.searchsorted(original)
        if at == len(self._sorted) or self._sorted[at] != original:
            return None
        group = int(self._starts.searchsorted(self._rows[at], "right")) - 1
        (row,) = self._group(group).slice(self._rows[at] - self._starts[group], 1).to_pylist()
        return row | {"shard": self._paths[row["shard"]]}


@lru_cache(maxsize=1)
def _index(folder: Location) -> _Index | None:
    try:
        return _Index(folder)
    except _DAMAGE as error:
        logger.debug("Nothing is taken from %s: %r", folder, error)
        return None
