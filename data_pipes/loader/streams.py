"""Batches, read and decoded in threads while the previous ones are in use."""

from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from weakshot.core.objectives.base import Batch
from weakshot.core.ops.transfer import to_device
from weakshot.core.rng import generator
from weakshot.core.world import World
from weakshot.data_pipes.images.decoder_spec import DecoderSpec
from weakshot.data_pipes.images.decoders import build_decoder
from weakshot.data_pipes.images.views import Views, centre_views, random_views
from weakshot.data_pipes.loader.reader import CACHE_BYTES, ShardReader
from weakshot.data_pipes.loader.samplers import WINDOW_ROWS, Epochs, Lanes, Sampler
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.settings import AugmentSettings
from weakshot.data_pipes.storage.remote import CONNECTIONS
from weakshot.data_pipes.threads import prefetch_map

# In batches. Encoded ones are small and storage can stall, so reading runs further ahead than
# decoding, whose results take memory on the training device.
READ_PREFETCH = 8
DECODE_PREFETCH = 2
DECODE_IMAGES = 256
"""The most that are decoded at once, since a decoder needs many times their final size."""
READ_AHEAD_IMAGES = 4096
"""In a single pass, this keeps 32 blocks on their way, which hides a slow request."""


class Column(Protocol):
    """Values by row, in memory or on disk."""

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Images:
    """Augmented images as a stream's inputs."""

    manifest: Manifest
    augment: AugmentSettings
    seed: int
    purpose: str
    """Names the random stream of the views, so that two streams with one seed differ."""
    cache_bytes: int = CACHE_BYTES


@dataclass(frozen=True)
class Stream:
    """A training input. Batch `step` depends on these fields alone, not on who reads it."""

    inputs: Images | Column
    labels: np.ndarray
    sampler: Sampler
    extras: Mapping[str, Column] = field(default_factory=dict)

    def batches(
        self, steps: range, world: World, decoder: DecoderSpec | None = None
    ) -> Generator[Batch, None, None]:
        """Yield this rank's `Batch` for each of `steps`, on `world.device`.

        `decoder` is needed only if the inputs are images. Close the generator to stop early.
        """
        local = world.share(self.sampler.size)
        plan = ((step, self.sampler.rows(step)) for step in steps)
        if not isinstance(self.inputs, Images):
            yield from self._stored(self.inputs, plan, world)
            return
        assert decoder is not None
        images, sizes = self.inputs, _sizes(self.inputs.manifest)
        reader = ShardReader(
            images.manifest, blocks=self.sampler.streams, cache_bytes=images.cache_bytes
        )

        def read(item: tuple[int, np.ndarray]) -> tuple[list[np.ndarray], Views, np.ndarray]:
            step, rows = item
            # A rank takes its part of the whole batch's draws, so the ranks do not change them.
            rng = generator(images.seed, f"{images.purpose} views", step)
            return (
                reader.read(rows[local]),
                random_views(sizes[rows[local]], images.augment, rng, local.start),
                rows,
            )

        warps = bool(images.augment.rotation or images.augment.mirrors)
        decode = build_decoder(decoder, min(DECODE_IMAGES, local.stop - local.start), warps=warps)

        def finish(item: tuple[list[np.ndarray], Views, np.ndarray]) -> Batch:
            encoded, views, rows = item
            parts = (slice(at, at + DECODE_IMAGES) for at in range(0, len(encoded), DECODE_IMAGES))
            pixels = [decode(encoded[part], views[part]) for part in parts]
            return self._batch(torch.cat(pixels) if len(pixels) > 1 else pixels[0], rows, world)

        with closing(prefetch_map(read, plan, threads=2, depth=READ_PREFETCH)) as fetched:
            # With two batches under way, no core idles while one is handed over.
            yield from prefetch_map(finish, fetched, threads=2, depth=DECODE_PREFETCH)

    def _stored(
        self, column: Column, plan: Iterable[tuple[int, np.ndarray]], world: World
    ) -> Generator[Batch, None, None]:
        """Read a window of steps at once, and pick each batch from it on the device."""
        size, local = self.sampler.size, world.share(self.sampler.size)
        windows = groupby(plan, lambda item: item[0] * size // WINDOW_ROWS)

        def read(batches: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            distinct, picks = np.unique(batches[:, local], return_inverse=True)
            return batches, column[distinct], picks

        stacks = (np.stack([rows for _, rows in window]) for _, window in windows)
        with closing(prefetch_map(read, stacks, threads=1, depth=1)) as fetched:
            for batches, values, picks in fetched:
                window = to_device(values, world.device)
                for rows, pick in zip(batches, to_device(picks, world.device), strict=True):
                    yield self._batch(_widened(window.index_select(0, pick)), rows, world)

    def _batch(self, inputs: Tensor, rows: np.ndarray, world: World) -> Batch:
        extras = {name: _tensor(column[rows], world) for name, column in self.extras.items()}
        return Batch(inputs, _tensor(self.labels[rows], world), _tensor(rows, world), extras)


def epochs_over(images: Manifest, size: int, seed: int) -> Sampler:
    """Choose a sampler that shows every image once an epoch, in batches of `size`.

    It is `Lanes`, unless the images come from several packs and all fit the reader's cache. Lanes
    would bring a small pack's images in bursts, so a full shuffle is used then.
    """
    mixed = len({shard.path.parent for shard in images.shards}) > 1
    if mixed and images.column("length").sum(dtype=np.int64) <= CACHE_BYTES:
        return Epochs(len(images), size, seed)
    return Lanes([shard.count for shard in images.shards], size, seed)


class CentreCrops:
    """Each image once, in order and unaugmented: for embedding, evaluation and prediction."""

    def __init__(self, decoder: DecoderSpec, crop: float, batch_size: int) -> None:
        self._decode = build_decoder(decoder, batch_size, warps=False)
        self._crop, self.batch_size = crop, batch_size

    def decode(self, encoded: list[np.ndarray], sizes: np.ndarray) -> Tensor:
        """Decode JPEGs of `sizes` [B, 2] (height, width) to central crops, uint8 [B, 3, S, S]."""
        return self._decode(encoded, centre_views(sizes, self._crop))

    def batches(self, manifest: Manifest) -> Generator[Tensor, None, None]:
        """Yield the manifest's images as uint8 [B, 3, S, S]. The last batch may be smaller."""
        reader, sizes = ShardReader(manifest, blocks=True, once=True), _sizes(manifest)
        size, count = self.batch_size, len(manifest)
        parts = np.split(np.arange(count), range(size, count, size))
        ahead = max(DECODE_PREFETCH, min(CONNECTIONS, READ_AHEAD_IMAGES // size))
        reading = prefetch_map(
            lambda rows: (reader.read(rows), sizes[rows]), parts, threads=ahead, depth=ahead
        )
        with closing(reading):
            yield from prefetch_map(
                lambda read: self.decode(*read), reading, threads=1, depth=DECODE_PREFETCH
            )


def _sizes(manifest: Manifest) -> np.ndarray:
    return np.stack([manifest.column("height"), manifest.column("width")], axis=1)


def _tensor(values: np.ndarray, world: World) -> Tensor:
    return _widened(to_device(values, world.device))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float16 else tensor
