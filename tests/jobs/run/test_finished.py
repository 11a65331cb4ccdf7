"""Repeating a finished run, and what a run records of its own speed."""

import json
import os
import shutil

import numpy as np
import pytest

import weakshot


@pytest.fixture
def again(tmp_path, task, small, timm_folder):
    """again(**settings) repeats a run, and says whether it wrote its results anew."""
    shutil.copytree(task / "test", tmp_path / "web")
    (tmp_path / "backbone").mkdir()
    for name in ("config.json", "model.safetensors"):
        (timm_folder[0] / name).rename(tmp_path / "backbone" / name)
    (tmp_path / "marks.csv").write_text("source,verdict\nkind0/right0.jpg,right\n")
    given = small | {"method": "plain", "epochs": 1, "network.pretrained": True}
    given |= {"web": tmp_path / "web", "backbone": tmp_path / "backbone"}
    given |= {"reviewed": tmp_path / "marks.csv"}

    def run(**settings):
        return weakshot.run(out=tmp_path / "run", settings=given | settings, quiet=True).metrics

    last = run()

    def repeat(**settings):
        nonlocal last
        before, last = last, run(**settings)
        return last != before

    return repeat


def test_any_change_to_what_a_run_read_or_wrote_repeats_it(again, tmp_path, monkeypatch):
    run, image = tmp_path / "run", tmp_path / "web" / "kind1" / "right1.jpg"
    changes = [
        lambda: os.utime(image),
        image.unlink,
        lambda: (tmp_path / "marks.csv").write_text("source,verdict\nkind0/right0.jpg,wrong\n"),
        lambda: os.utime(tmp_path / "backbone" / "model.safetensors"),
        (run / "report.html").unlink,
        lambda: (run / "model" / "model.safetensors").write_bytes(b""),
        lambda: shutil.rmtree(run / "tensorboard"),
        lambda: shutil.rmtree(run / "store"),
        lambda: [marker.write_text("{") for marker in run.glob("store/run/*/done.json")],
        lambda: monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1"),
    ]
    assert not again()
    for change in changes:
        change()
        assert [again(), again()] == [True, False]
    assert [again(seed=1), again(seed=1), again()] == [True, False, True]


def test_stages_record_their_rate_wait_and_memory(finished):
    stages = finished.metrics["stages"]
    assert all(0.1 < stage["peak_memory_gib"] < 16 for stage in stages.values())
    for title in ("embed web", "train classifier"):
        assert 0 < stages[title]["data_wait_percent"] < 100
    assert "data_wait_percent" not in stages["pack web"]


def test_a_peak_is_that_of_its_own_stretch():
    from weakshot.distributed.runtime.memory import in_use, watch_memory

    with watch_memory() as first:
        held = np.ones(1 << 28, np.uint8)
    del held
    with watch_memory() as second:
        pass
    assert first.host - second.host == pytest.approx(1 << 28, rel=0.2)
    assert second.host == pytest.approx(in_use().host, rel=0.05)


def test_profile_traces_a_few_steps_and_changes_no_result(run_task, finished, tmp_path):
    run = run_task(tmp_path, profile=True)
    traces = {
        path.stem: [event["name"] for event in json.loads(path.read_bytes())["traceEvents"]]
        for path in (tmp_path / "profile").iterdir()
    }
    assert traces["fit-SimNet-head"].count("update discriminator") == 5
    assert any("pair_logits" in name for name in traces["fit-SimNet-head"])
    assert "aten::conv2d" in traces["embed-web"]
    assert run.metrics["pairs"] == finished.metrics["pairs"]
    reused = run_task(tmp_path / "again", profile=True, store=tmp_path / "store")
    assert any("new --store" in note for note in reused.metrics["notes"])
