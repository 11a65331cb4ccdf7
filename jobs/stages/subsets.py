"""Sets made from the rows of other sets. Images stay in their shards, and features are copied."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from weakshot.core.progress import Event, Listener
from weakshot.data_pipes.loader.features import FeatureStore, open_features, write_features
from weakshot.data_pipes.manifest import Manifest, join
from weakshot.data_pipes.samples import IDENTITY, Samples, with_column
from weakshot.data_pipes.storage.locations import Location
from weakshot.jobs.pipeline import RunContext, Splits


class Part(NamedTuple):
    """Some rows of a set, for `assemble`."""

    samples: Samples
    kept: np.ndarray
    """The mask [N] of those rows."""
    labels: np.ndarray | None = None
    """New class names, one for each kept row."""

    @property
    def table(self) -> pa.Table:
        table = self.samples.table.filter(self.kept)
        if self.labels is None:
            return table
        return with_column(table, "label", pa.array(self.labels, pa.large_string()))


def keep_rows(context: RunContext, splits: Splits, role: str, kept: np.ndarray) -> Splits:
    """Return the splits with one set narrowed to the rows of the mask `kept` [N]."""
    samples = splits[role]
    if isinstance(samples, Manifest):
        return splits.with_set(role, samples.only(kept))
    if kept.all():
        return splits
    return splits.with_set(role, assemble(context, role, [Part(samples, kept)]))


def hold_out_shots(context: RunContext, splits: Splits, held: np.ndarray) -> Splits:
    """Return the splits without the clean rows of the mask `held`, withholding their web copies."""
    web, pictures = splits["web"], splits.groups_of("clean", splits["clean"])[held]
    copies = web.column("id")[np.isin(splits.groups_of("web", web), pictures)]
    return keep_rows(context, splits.withholding(copies), "clean", ~held)


def assemble(context: RunContext, role: str, parts: Sequence[Part]) -> Samples:
    """Lay the parts, all images or all features, end to end. `role` is for the stage's title."""
    if manifests := [m.only(kept, new) for m, kept, new in parts if isinstance(m, Manifest)]:
        return join(manifests)
    stores = [part.samples for part in parts if isinstance(part.samples, FeatureStore)]

    def build(folder: Location, listener: Listener) -> None:
        def chunks() -> Iterator[np.ndarray]:
            for store, (_, kept, _) in zip(stores, parts, strict=True):
                for rows, chunk in store.half_chunks():
                    if kept[rows].any():
                        yield chunk[kept[rows]]
                    listener(Event(len(chunk)))

        chosen = Samples(pa.concat_tables(part.table for part in parts))
        write_features(folder, chosen, chunks(), len(stores[0].mean), folder.name)

    depends = [
        (store.fingerprint, np.flatnonzero(~kept).tolist(), labels is not None and [*labels])
        for store, (_, kept, labels) in zip(stores, parts, strict=True)
    ]
    total = sum(map(len, stores))
    return open_features(context.stage(f"select {role}", "distinct", 2, depends, build, total).path)


def with_reviewed(
    context: RunContext, splits: Splits, clean: FeatureStore, web: FeatureStore
) -> FeatureStore:
    """Return the clean features plus the reviewed web images, each under its true label."""
    known = {key: label for key, label in sorted(splits.verified.items()) if label is not None}
    if not known:
        return clean

    def build(folder: Location, listener: Listener) -> None:
        rows = web.rows_at(list(known))
        labels = pa.array(known.values(), pa.large_string())
        reviewed = with_column(web.table.select(IDENTITY).take(rows), "label", labels)
        chunks: list[np.ndarray] = [web.file[rows]]
        chunks += [chunk for _, chunk in clean.half_chunks()]
        joined = Samples(pa.concat_tables([reviewed, clean.table.select(IDENTITY)]))
        write_features(folder, joined, chunks, len(web.mean), folder.name)

    depends = (web.fingerprint, clean.fingerprint, list(known.items()))
    return open_features(context.stage("gather verified", "verified", 1, depends, build).path)
