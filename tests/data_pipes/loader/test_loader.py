import io
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from weakshot.core.world import World
from weakshot.data_pipes.images.decoder_spec import FILL, DecoderSpec
from weakshot.data_pipes.images.decoders import best_decoder, build_decoder
from weakshot.data_pipes.images.render import CpuRenderer, render_with_torch
from weakshot.data_pipes.images.views import Views, random_views
from weakshot.data_pipes.loader.reader import ShardReader
from weakshot.data_pipes.loader.samplers import Lanes
from weakshot.data_pipes.loader.streams import CentreCrops, Images, Stream, epochs_over
from weakshot.data_pipes.manifest import join
from weakshot.data_pipes.settings import AugmentSettings

CPU = torch.device("cpu")


@pytest.fixture(params=["dali", "torchvision"])
def decoder(request, device):
    if request.param == "dali" and best_decoder() != "dali":
        pytest.skip("DALI is not installed")
    return DecoderSpec(request.param, 24, device, 2)


def stream(manifest, size=10):
    sampler = Lanes([shard.count for shard in manifest.shards], size, 0)
    images = Images(manifest, AugmentSettings(), 0, "train")
    return Stream(images, manifest.labels(manifest.classes), sampler, {"id": manifest.column("id")})


def test_views_match_pillow(decoder, packed):
    (data,) = ShardReader(packed, blocks=False).read(np.array([0]))
    views = Views(np.array([[3, 5, 30, 33]] * 3), np.deg2rad([0, 0, 20]), np.array([0, 1, 0], bool))
    batch = build_decoder(decoder, 3, warps=True)([data] * 3, views)
    assert (batch.dtype, batch.device.type) == (torch.uint8, decoder.device.type)
    assert batch.is_contiguous(memory_format=torch.channels_last)
    crop = (
        Image.open(io.BytesIO(data))
        .crop((5, 3, 38, 33))
        .resize((24, 24), Image.Resampling.BILINEAR)
    )
    turned = crop.rotate(20, Image.Resampling.BILINEAR, fillcolor=(FILL,) * 3)
    wanted = (crop, crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT), turned)
    slack = 0 if decoder.device == CPU else 4  # nvJPEG upsamples colour differently.
    for got, want, bound in zip(batch.cpu(), wanted, (1, 1, 3), strict=True):
        assert np.abs(got.permute(1, 2, 0).numpy() - np.asarray(want, float)).mean() < bound + slack


@pytest.mark.parametrize("shape", [(8, 8), (8, 36), (36, 8)])
def test_an_axis_that_grows_is_bicubic(decoder, shape):
    file = io.BytesIO()
    noise = np.random.default_rng(0).integers(60, 200, (40, 40), np.uint8)
    Image.fromarray(noise).convert("RGB").save(file, "JPEG", quality=100)
    views = Views(np.array([[0, 0, *shape]]), np.zeros(1), np.zeros(1, bool))
    (got,) = build_decoder(decoder, 1, warps=False)([np.array(file.getbuffer())], views).cpu()
    height, width = shape
    crop = Image.open(file).crop((0, 0, width, height))
    shrunk = crop.resize((min(width, 24), min(height, 24)), Image.BILINEAR)
    want = np.asarray(shrunk.resize((24, 24), Image.BICUBIC), float)
    assert np.abs(got.permute(1, 2, 0).numpy() - want)[4:-4, 4:-4].mean() < 1.5


def test_a_batch_is_the_same_on_any_ranks_and_after_a_restart(decoder, packed):
    whole = list(stream(packed).batches(range(12), World(device=decoder.device), decoder))
    shares = [
        list(stream(packed).batches(range(8, 12), World(rank, 3, decoder.device), decoder))
        for rank in range(3)
    ]
    for batch, *parts in zip(whole[8:], *shares, strict=True):
        assert torch.equal(torch.cat([part.inputs for part in parts]), batch.inputs)
        assert all(torch.equal(part.labels, batch.labels) for part in parts)
        assert batch.extras["id"].tolist() == packed.column("id")[batch.rows.cpu()].tolist()


def test_centre_crops_give_each_image_once_in_order(decoder, packed):
    crops = CentreCrops(decoder, 0.9, 40)
    batches = list(crops.batches(packed))
    assert [len(batch) for batch in batches] == [40, 40, 16]
    alone = crops.decode(
        ShardReader(packed, blocks=False).read(np.array([85])), np.array([[36, 42]])
    )
    assert torch.equal(batches[2][5], alone[0])


def test_reading_runs_ahead_of_the_consumer(packed):
    third_is_ready = threading.Event()

    class Witness:
        calls = 0

        def __getitem__(self, rows):
            self.calls += 1
            if self.calls == 3:
                third_is_ready.set()
            return rows

    plain = stream(packed)
    watched = Stream(plain.inputs, plain.labels, plain.sampler, {"witness": Witness()})
    with closing(
        watched.batches(range(9), World(), DecoderSpec("torchvision", 24, CPU, 1))
    ) as batches:
        next(batches)
        assert third_is_ready.wait(60)


def test_random_views_stay_inside_any_image():
    rng = np.random.default_rng(0)
    sizes = np.concatenate([rng.integers(1, 900, (5000, 2)), np.full((5000, 2), 200)])
    views = random_views(sizes, AugmentSettings(), rng)
    corners, shapes = views.boxes[:, :2], views.boxes[:, 2:]
    assert (corners >= 0).all()
    assert (shapes >= 1).all()
    assert (corners + shapes <= sizes).all()
    areas = shapes[5000:].prod(1) / 200**2
    assert (areas.min(), areas.max()) == pytest.approx((0.5, 1), abs=0.03)
    assert np.rad2deg([views.angles.min(), views.angles.max()]) == pytest.approx([-30, 30], abs=0.1)
    assert views.flips.mean() == pytest.approx(0.5, abs=0.02)


def test_the_gpu_graph_of_dali_can_be_defined_without_a_gpu():
    pytest.importorskip("nvidia.dali")
    from weakshot.data_pipes.images.decode_dali import define

    pipeline = define(
        DecoderSpec("dali", 224, torch.device("cuda"), 2), 8, renders=True, warps=True
    )
    assert b"mixed" in pipeline.serialize()


@pytest.mark.parametrize("side", [8, 33, 224])
def test_the_integer_warp_is_within_rounding_of_grid_sample(side):
    noise = np.random.default_rng(0).integers(0, 256, (6, side, side, 3), np.uint8)
    crops = torch.from_numpy(noise)
    angles, flips = np.deg2rad([0, 0, 180, 29, -45, 90]), np.array([0, 1, 0, 1, 0, 0], bool)
    views = Views(np.array([[0, 0, side, side]] * 6), angles, flips)
    got = CpuRenderer(DecoderSpec("torchvision", side, CPU, 2), True)(crops.__getitem__, views)
    error = got.int() - render_with_torch(crops, views, side, warps=True)
    assert error.abs().max() <= 2
    assert error.float().mean().abs() < 0.05
    assert torch.equal(got[:2].permute(0, 2, 3, 1), torch.stack([crops[0], crops[1].flip(1)]))


def test_what_a_gpu_renders_with_gives_the_cpus_views(packed):
    pytest.importorskip("nvidia.dali")
    from weakshot.data_pipes.images.decode_dali import DaliDecoder

    data, spec = (
        ShardReader(packed, blocks=False).read(np.arange(8)),
        DecoderSpec("dali", 32, CPU, 1),
    )
    views = random_views(np.array([[36, 42]] * 8), AugmentSettings(), np.random.default_rng(0))
    ours, dalis = (DaliDecoder(spec, 8, True, renders)(data, views) for renders in (False, True))
    crops = [
        torch.from_numpy(np.array(Image.open(io.BytesIO(jpeg)))[y : y + h, x : x + w])
        for jpeg, (y, x, h, w) in zip(data, views.boxes, strict=True)
    ]
    for other in (dalis, render_with_torch(crops, views, 32, warps=True)):
        assert (other.float() - ours).abs().mean() < 1.5


def test_a_small_pack_is_spread_evenly_over_a_larger_ones_batches(packed):
    other = replace(
        packed.between(0, packed.shards[0].count),
        shards=(replace(packed.shards[0], path=Path("other/0.tar")),),
    )
    sampler = epochs_over(join([packed] * 50 + [other] * 5), 64, 0)
    small = [(sampler.rows(step) >= 50 * len(packed)).sum() for step in range(76)]
    assert max(small) < 8
    assert isinstance(epochs_over(packed, 64, 0), Lanes)
