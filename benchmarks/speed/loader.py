"""An epoch of augmented batches, from shards of typical photos and from a raw scrape."""

import io
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.io import decode_jpeg

from weakshot.benchmarks.fixtures import photos
from weakshot.benchmarks.harness.timing import OURS, Bench, Case, Check, Result, Sides
from weakshot.benchmarks.speed.peers import loaders
from weakshot.core.rng import generator
from weakshot.core.world import World
from weakshot.data_pipes.images.decoder_spec import FILL, DecoderName, DecoderSpec
from weakshot.data_pipes.images.decoders import best_decoder
from weakshot.data_pipes.images.normalise import DEFAULT_SHORT_SIDE
from weakshot.data_pipes.images.views import random_views
from weakshot.data_pipes.loader.reader import ShardReader
from weakshot.data_pipes.loader.streams import Images, Stream, epochs_over
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.packing.pack import SHARD_IMAGES
from weakshot.data_pipes.settings import AugmentSettings

SIDE = 224
DECODING = "decoding alone"
_LONGEST = 6928  # At 4:3, 36 megapixels.


def measure(bench: Bench) -> Iterator[Result]:
    """Time an epoch of typical photos, and one of a raw scrape."""
    bench.has("nvidia.dali", "DALI as the decoder")
    yield bench.time(_typical(bench))
    yield bench.time(_scrape(bench))


def _typical(bench: Bench) -> Case:
    # The peer's workers take whole shards, so give each the same number.
    count = bench.size(32, 2 * SHARD_IMAGES, SHARD_IMAGES) * torch.get_num_threads()
    photos.write_photos(bench.scratch / "photos", [(500, 375, "jpg")] * min(count, 128), count)
    ours = _Loader(bench, photos.packed(bench.scratch / "photos", bench.scratch / "shards", 0))
    sides: Sides = {OURS: ours.epoch}
    others: Sides = {DECODING: ours.decode_only}
    if best_decoder() == "dali":
        others[f"{OURS} with torchvision's decoder"] = partial(ours.epoch, "torchvision")
    peer = "webdataset, Pillow and torchvision"
    if bench.has("webdataset", "webdataset as the loader's peer"):
        tars = [str(shard.path) for shard in ours.images.shards]
        sides[peer] = loaders.from_shards(tars, SIDE, ours.batch_size, bench.device)
    assert all(epoch() == count for epoch in (sides | others).values())
    kilobytes = ours.images.column("length").mean() / 1000
    return Case(
        "Loader",
        f"500 × 375 JPEGs of {kilobytes:.0f} kB to {SIDE} px, decoded by {best_decoder()}",
        ours.check(),
        sides,
        DECODING,
        others=others,
        images=count,
        elsewhere={peer: loaders.workers_memory},
    )


def _scrape(bench: Bench) -> Case:
    kinds = photos.scrape_kinds(*bench.size((16, 700), (256, _LONGEST), (256, _LONGEST)))
    source, count = bench.scratch / "scrape", len(kinds) * bench.size(1, 2, 16)
    files = photos.write_photos(source, kinds, count)
    ours = _Loader(bench, photos.packed(source, bench.scratch / "small", DEFAULT_SHORT_SIDE))
    peer = "Pillow and torchvision, before packing"
    sides = {
        OURS: ours.epoch,
        peer: loaders.from_files(files, SIDE, ours.batch_size // 4, bench.device),
    }

    def packing() -> int:
        with tempfile.TemporaryDirectory(dir=bench.scratch) as out:
            return len(photos.packed(source, Path(out), DEFAULT_SHORT_SIDE))

    others = {DECODING: ours.decode_only, "packing": packing}
    if not bench.on_gpu:  # A batch of these at full size may not fit a GPU.
        whole = _Loader(bench, photos.packed(source, bench.scratch / "whole", 0))
        others[f"{OURS}, packed at full size"] = whole.epoch
    assert all(epoch() == count for epoch in sides.values())
    pixels = np.array([width * height for width, height, _ in kinds]) / 1e6
    return Case(
        "Loader, a raw scrape after packing",
        f"30% PNG, from 80 px to {pixels.max():.0f} megapixels, {pixels.mean():.1f} on average",
        ours.check(),
        sides,
        DECODING,
        others=others,
        images=count,
        elsewhere={peer: loaders.workers_memory},
    )


class _Loader:
    def __init__(self, bench: Bench, images: Manifest) -> None:
        self.images, self._world = images, World(device=bench.device)
        self.batch_size, self._threads = bench.size(8, 64, 256), torch.get_num_threads()
        sampler = epochs_over(images, self.batch_size, 0)
        inputs = Images(images, AugmentSettings(), 0, "train")
        self._stream = Stream(inputs, images.labels(images.classes), sampler)
        encoded = ShardReader(images, blocks=True).read(np.arange(len(images)))
        self._encoded = [torch.from_numpy(image.copy()) for image in encoded]

    def batches(self, steps: int, decoder: DecoderName | None = None) -> Iterator[torch.Tensor]:
        spec = DecoderSpec(decoder or best_decoder(), SIDE, self._world.device, self._threads)
        return (batch.inputs for batch in self._stream.batches(range(steps), self._world, spec))

    def epoch(self, decoder: DecoderName | None = None) -> int:
        return sum(map(len, self.batches(len(self.images) // self.batch_size, decoder)))

    def decode_only(self) -> int:
        """Whole images from memory, by libjpeg-turbo on every core or by nvJPEG."""
        encoded, step = self._encoded, self.batch_size
        batches = [encoded[first : first + step] for first in range(0, len(encoded), step)]
        if self._world.device.type == "cuda":
            return sum(len(decode_jpeg(batch, device=self._world.device)) for batch in batches)
        with ThreadPoolExecutor(self._threads) as pool:
            return sum(pool.map(lambda data: decode_jpeg(data).ndim > 0, encoded))

    def check(self) -> Check:
        """The first batch against the same views by Pillow."""
        (batch,), rows = self.batches(1), self._stream.sampler.rows(0)
        sizes = np.stack([self.images.column(name)[rows] for name in ("height", "width")], axis=1)
        views = random_views(sizes, AugmentSettings(), generator(0, "train views", 0))
        errors = []
        for at, (top, left, height, width) in enumerate(views.boxes.tolist()):
            image = Image.open(io.BytesIO(self._encoded[rows[at]].numpy()))
            view = image.crop((left, top, left + width, top + height)).resize((SIDE, SIDE), 2)
            view = view.rotate(np.rad2deg(views.angles[at]), 2, fillcolor=(FILL,) * 3)  # type: ignore[arg-type]
            wanted = np.asarray(view, float)[:, :: -1 if views.flips[at] else 1]
            errors.append(np.abs(batch[at].permute(1, 2, 0).cpu().numpy() - wanted).mean())
        return Check("The mean difference from Pillow, in levels", float(np.mean(errors)), 4)
