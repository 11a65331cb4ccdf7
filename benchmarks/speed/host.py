"""What the host's own code allows, with a decoder and a network that cost nothing.

A GPU can go no faster than this, so these cases need none. They have no peers.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from weakshot.benchmarks.fixtures.slow_store import LATENCY, slow
from weakshot.benchmarks.harness.timing import OURS, Bench, Case, Check, Result
from weakshot.core.rng import generator
from weakshot.core.world import World
from weakshot.data_pipes.images.decoder_spec import DecoderSpec
from weakshot.data_pipes.loader import streams
from weakshot.data_pipes.loader.feature_cache import FeatureCache
from weakshot.data_pipes.loader.features import JoinedFeatures, open_features
from weakshot.data_pipes.loader.samplers import Windows
from weakshot.data_pipes.manifest import SCHEMA, Manifest, Shard
from weakshot.data_pipes.packing.pack import SHARD_IMAGES
from weakshot.data_pipes.settings import AugmentSettings
from weakshot.data_pipes.storage.locations import Location
from weakshot.distributed.runtime.devices import WorkerContext
from weakshot.distributed.tasks.embed import MAX_BATCH, MAX_TASK_SEGMENTS, ImagesToEmbed, embed_into
from weakshot.distributed.tasks.features import store_features
from weakshot.distributed.workers.base import Workers

IMAGE_BYTES = 35_000
"""A typical photo, packed at a short side of 256."""
WIDTH, CLASSES = 512, 1000
HEAD_BATCH = 4096
"""That of a head on millions of features."""
_CPU = torch.device("cpu")
_DECODER = DecoderSpec("torchvision", 1, _CPU, 1)
_READING = "reading the bytes alone"


def measure(bench: Bench) -> Iterator[Result]:
    """Time embedding from a slow store, the training loader, and the feature store."""
    shard = bench.scratch / "shard"
    shard.write_bytes(generator(0, "shard").bytes(SHARD_IMAGES * IMAGE_BYTES))
    with patch.object(streams, "build_decoder", lambda *_, **__: _first_bytes):
        yield bench.time(_embedding(bench, shard))
        for ranks in (1, 64):
            yield bench.time(_loading(bench, shard, ranks))
    for case in _features(bench):
        yield bench.time(case)


def _first_bytes(images: Sequence[np.ndarray], views: Any) -> Tensor:
    """Stands in for the decoder, and shows which images it was given."""
    return torch.tensor([image[0] for image in images], dtype=torch.uint8)


def _manifest(shard: Location, shards: int) -> Manifest:
    """A set whose shards are all one file, so that it needs no large disk."""
    rows = np.arange(shards * SHARD_IMAGES)
    labels = pa.array(map(str, range(CLASSES))).take(
        generator(0, "labels").permutation(rows) % CLASSES
    )
    columns = {"id": rows, "source": labels, "label": labels, "content": rows}
    columns |= {"shard": rows // SHARD_IMAGES, "offset": rows % SHARD_IMAGES * IMAGE_BYTES}
    for name, value in (("length", IMAGE_BYTES), ("width", 341), ("height", 256)):
        columns[name] = np.full(len(rows), value)
    table = pa.table(columns).select(SCHEMA.names).cast(SCHEMA)
    return Manifest(table, tuple(Shard(shard, str(n), SHARD_IMAGES) for n in range(shards)))


def _wrong_images(shard: Path, rows: np.ndarray, got: np.ndarray) -> Check:
    wanted = np.fromfile(shard, np.uint8)[rows % SHARD_IMAGES * IMAGE_BYTES]
    return Check("Images that are out of place", float((got != wanted).sum()), 0)


def _read(shard: Path, images: int) -> None:
    with shard.open("rb", 0) as file:
        for first in range(0, images, 128):
            os.pread(file.fileno(), 128 * IMAGE_BYTES, first % SHARD_IMAGES * IMAGE_BYTES)


def _embedding(bench: Bench, shard: Path) -> Case:
    images = _manifest(slow(shard), bench.size(2, MAX_TASK_SEGMENTS, MAX_TASK_SEGMENTS))
    crops, folder = streams.CentreCrops(_DECODER, 1, MAX_BATCH), bench.scratch / "embedded"

    def network(pixels: Tensor) -> Tensor:
        return pixels[:, None].expand(-1, WIDTH)

    def embed() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        embed_into(
            FeatureCache(slow(folder)), network, crops, ImagesToEmbed(images), WorkerContext()
        )

    embed()
    rows, chunks = FeatureCache(folder).find(images.column("content")).read()
    return Case(
        "Host: embedding from an object store",
        f"{LATENCY * 1e3:.0f} ms a request, images of {IMAGE_BYTES // 1000} kB",
        _wrong_images(shard, rows, np.concatenate([*chunks])[:, 0]),
        {OURS: embed},
        _READING,
        others={_READING: partial(_read, shard, len(images))},
        images=len(images),
    )


def _loading(bench: Bench, shard: Path, ranks: int) -> Case:
    images, steps = _manifest(shard, bench.size(32, 8192, 8192)), bench.size(2, 256, 256)
    sampler = streams.epochs_over(images, MAX_BATCH * ranks, 0)
    inputs = streams.Images(images, AugmentSettings(), 0, "train")
    stream = streams.Stream(inputs, images.labels(images.classes), sampler)
    world = replace(World(), rank=ranks // 2, size=ranks)
    # One loader goes on through all turns, as it would through an epoch.
    batches = stream.batches(range(1 << 30), world, _DECODER)
    first = next(batches)
    rows = first.rows.numpy()[world.share(sampler.size)]
    return Case(
        f"Host: the training loader, {ranks} rank{'s' * (ranks > 1)}",
        f"{MAX_BATCH} images a rank, of {len(images):,}",
        _wrong_images(shard, rows, first.inputs.numpy()),
        {OURS: lambda: [next(batches) and None for _ in range(steps)]},
        _READING,
        others={_READING: partial(_read, shard, steps * MAX_BATCH)},
        images=steps * MAX_BATCH,
    )


def _features(bench: Bench) -> Iterator[Case]:
    """One worker's writing of a store from its cache, and one epoch of a head's batches."""
    samples, folder = _manifest(Path(), bench.size(4, 1024, 1024)), bench.scratch / "features"
    rng, count = generator(0, "features"), len(samples)
    values = np.tile(
        rng.normal(size=(SHARD_IMAGES, WIDTH)).astype(np.float16), (len(samples.shards), 1)
    )
    cache = FeatureCache(bench.scratch / "segments")
    for keys in np.split(samples.column("content"), len(samples.shards)):
        cache.add(keys, values[keys])
    write = partial(store_features, Workers(_CPU), folder, samples, cache, WIDTH)

    def save() -> None:
        with (bench.scratch / "plain").open("wb") as file:
            file.write(values.data)
            os.fsync(file.fileno())

    write()
    store, sampler = open_features(folder), Windows(count, HEAD_BATCH, 0)
    stream = streams.Stream(JoinedFeatures([(store, store)]), store.labels(store.classes), sampler)
    steps = range(count // sampler.size)
    first = next(stream.batches(steps, World()))
    wrong = (first.inputs.numpy() != values[store.column("id")[first.rows]]).any(1).sum()
    check = Check("Rows that are out of place", float(wrong), 0)
    size = f"{count:,} × {WIDTH} in {CLASSES:,} classes"
    plain, indexing = "one plain write and sync", "indexing an array in memory"
    yield Case(
        "Host: writing features, a worker",
        size,
        check,
        {OURS: write},
        plain,
        None,
        {plain: save},
        count,
    )
    held, batches = torch.from_numpy(values), torch.randperm(count).split(sampler.size)
    yield Case(
        "Host: reading shuffled features",
        size,
        check,
        {OURS: lambda: [len(batch.inputs) for batch in stream.batches(steps, World())]},
        indexing,
        others={indexing: lambda: [len(held.index_select(0, rows).float()) for rows in batches]},
        images=count,
    )
