"""A run's work grows with what has changed, and its results do not depend on the store's past."""

import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import weakshot
from weakshot.data_pipes.packing import pack
from weakshot.data_pipes.storage.files import read_table

PLAIN = {"method": "plain", "base": None, "epochs": 2, "pack__short_side": 32}


@pytest.fixture
def changed(run_task, task, tmp_path, monkeypatch):
    """After a first run on tmp_path/web: run() gives (decoded, embedded, the run)."""
    shutil.copytree(task / "web", tmp_path / "web")
    decoded, normalise = [], pack.normalise
    monkeypatch.setattr(pack, "normalise", lambda *a, **k: decoded.append(1) or normalise(*a, **k))
    monkeypatch.setattr(pack, "SHARD_IMAGES", 20)
    monkeypatch.setattr("weakshot.distributed.tasks.embed.SEGMENT_IMAGES", 32)

    def run(out="run", web="web", **settings):
        decoded.clear()
        found = run_task(tmp_path / out, web=tmp_path / web, test=None, **PLAIN | settings)
        stage = found.metrics["stages"]["embed web"]
        return len(decoded), 0 if stage["reused"] else stage["images"], found

    assert run()[:2] == (96, 96)
    return run


def newest(run, kind, name):
    return max(run.out.glob(f"store/{kind}/*/{name}"), key=os.path.getmtime)


def test_only_new_pictures_are_decoded_and_embedded(changed, tmp_path, write_classes):
    web = tmp_path / "web"
    (web / "kind0").rename(web / "renamed")
    (web / "kind1" / "right7.jpg").rename(web / "kind2" / "moved.jpg")
    (web / "kind1" / "right8.jpg").unlink()
    write_classes(web, [5], 3, seed=8)
    Image.open(web / "kind3" / "right9.jpg").rotate(180).save(web / "kind3" / "right9.jpg")
    decoded, embedded, grown = changed()
    assert (decoded, embedded) == (4, 4)
    fresh = changed("fresh")[2]
    for kind, name in (("pack", "manifest.parquet"), ("features", "index.parquet")):
        assert read_table(newest(grown, kind, name)).equals(read_table(newest(fresh, kind, name)))
    features = [np.load(newest(run, "features", "features.npy")) for run in (grown, fresh)]
    np.testing.assert_allclose(*features, rtol=2e-3, atol=1e-6)


def test_a_moved_source_costs_nothing(changed, tmp_path):
    (tmp_path / "web").rename(tmp_path / "elsewhere")
    assert changed(web="elsewhere")[:2] == (0, 0)


def test_another_format_takes_nothing_from_the_earlier_pack(changed):
    assert changed(pack__quality=50)[:2] == (96, 96)


@pytest.mark.parametrize("damage", ["gone", "shard", "manifest"])
def test_a_damaged_earlier_pack_only_costs_time(changed, tmp_path, damage):
    (folder,) = (tmp_path / "run" / "store" / "pack").iterdir()
    if damage == "gone":
        shutil.rmtree(folder)
    else:
        file = folder / {"shard": "shard-000000.tar", "manifest": "manifest.parquet"}[damage]
        file.write_bytes(bytes(file.stat().st_size))
    (tmp_path / "web" / "kind1" / "right8.jpg").unlink()
    decoded, embedded, _ = changed()
    assert (decoded >= 18, embedded) == (True, 0)


@pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="it needs an x86 CPU")
def test_int8_features_are_kept_apart_and_the_model_predicts_in_floats(
    changed, siglip_folder, tmp_path, task, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    net = {"backbone": siglip_folder, "network__pretrained": True, "engine__precision": "auto"}
    features = {}
    for int8 in (False, True):
        _, embedded, run = changed(**net, engine__int8=int8)
        assert embedded == 96
        features[int8] = np.load(newest(run, "features", "features.npy")).astype(np.float32)
    assert (
        0
        < np.linalg.norm(features[True] - features[False])
        < 0.05 * np.linalg.norm(features[False])
    )
    files, found = sorted(task.glob("test/*/*")), []
    for has_bfloat16 in (False, True):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda has=has_bfloat16: has)
        found.append(weakshot.load(run.out).probabilities(files))
    np.testing.assert_array_equal(*found)


def test_compiled_features_are_kept_apart_and_take_one_graph(changed):
    from torch._dynamo.testing import CompileCounter

    counter, (*_, run) = CompileCounter(), changed()
    features = [np.load(newest(run, "features", "features.npy"))]
    with torch.compiler.set_stance(force_backend=counter):
        assert changed(engine__compile=True)[1] == 96
    features.append(np.load(newest(run, "features", "features.npy")))
    assert counter.frame_count == 1
    np.testing.assert_allclose(*features, atol=0.01, rtol=0.01)
