import csv
import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import weakshot
from weakshot.data_pipes.storage.weights import WEIGHTS, load_tensors


def scores_of(run):
    return pq.read_table(run.out / "scores.parquet").sort_by("id")


def weights_of(run):
    return load_tensors(run.out / "model" / WEIGHTS)


def redone(run):
    stages = run.metrics["stages"].items()
    return {title for title, stage in stages if not stage["reused"]} - {"draw thumbnails"}


def test_simtrans_finds_the_wrong_images_and_learns_the_classes(finished):
    scores = scores_of(finished)
    assert scores.column_names == [
        "id",
        "source",
        "label",
        "score",
        "weight",
        "duplicate_group",
        "train_label",
        "input",
    ]
    assert len(set(scores["id"].to_pylist())) == 96
    right = ["right" in source for source in scores["source"].to_pylist()]
    assert roc_auc_score(right, scores["score"]) > 0.95
    means = scores.group_by("label").aggregate([("weight", "mean")])["weight_mean"]
    assert means.to_pylist() == pytest.approx([1] * 4)
    metrics = finished.metrics
    assert (metrics["method"], metrics["top1"], metrics["top5"], metrics["images"]) == (
        "simtrans",
        100,
        100,
        20,
    )
    assert metrics["pairs"]["novel"]["similar"]["f1"] > 60
    assert metrics["stages"]["embed web"]["images_per_second"] > 0
    assert any("Eq. 3) has nothing to train" in note for note in metrics["notes"])


def test_the_run_directory_keeps_the_contract(finished):
    names = {path.name for path in finished.out.iterdir() if not path.name.startswith(".")}
    assert names == {
        *("scores.parquet", "skipped.csv", "metrics.json", "model", "report.html", "config.yaml"),
        *("duplicates.csv", "tensorboard", "store", "log.txt"),
    }
    assert json.loads((finished.out / "metrics.json").read_text())["format_version"] == 1
    kinds = {path.suffix for path in finished.out.rglob("*.*") if "tfevents" not in path.name}
    assert kinds == {
        "",
        ".parquet",
        ".csv",
        ".txt",
        ".json",
        ".safetensors",
        ".html",
        ".yaml",
        ".tar",
        ".npy",
    }
    modes = {path.stat().st_mode for path in (finished.out / "model").iterdir()}
    assert len(modes) == 1


def test_the_saved_config_repeats_the_run_from_its_store(finished, tmp_path):
    again = weakshot.run(
        config=finished.out / "config.yaml", out=tmp_path, store=finished.out / "store", quiet=True
    )
    assert not redone(again)
    assert scores_of(again) == scores_of(finished)
    for run in (finished, again):
        events = EventAccumulator(str(run.out / "tensorboard" / "fit-SimNet-head")).Reload()
        assert [event.step for event in events.Tensors("loss/relation")][-1] == 60


@pytest.mark.parametrize(
    ("change", "stages"),
    [
        ({"engine__zero": 2, "simtrans__alpha": 0.5, "train__backbone_lr": 1}, set()),
        ({"train__lr": 0.01}, {"train classifier", "calibrate", "evaluate test"}),
        ({"simtrans__weights": False}, {"score", "train classifier", "calibrate", "evaluate test"}),
        (
            {"simnet__adversarial": False},
            {
                "fit SimNet head",
                "score",
                "evaluate pairs",
                "train classifier",
                "calibrate",
                "evaluate test",
            },
        ),
    ],
)
def test_a_changed_setting_redoes_only_what_depends_on_it(
    finished, run_task, tmp_path, change, stages
):
    shutil.copytree(finished.out / "store", tmp_path / "store")
    assert redone(run_task(tmp_path, **change)) == stages


def test_a_pack_gives_the_same_result_as_its_folder(finished, run_task, command, task, tmp_path):
    command("pack", task / "web", "--out", tmp_path / "pack")
    scores = scores_of(run_task(tmp_path / "run", web=tmp_path / "pack"))
    assert scores.drop_columns("input") == scores_of(finished).drop_columns("input")


def test_test_labels_never_reach_the_model(finished, run_task, task, tmp_path):
    for old, new in zip("0123", "1230", strict=True):
        shutil.copytree(task / "test" / f"kind{old}", tmp_path / "test" / f"kind{new}")
    swapped = run_task(tmp_path / "run", test=tmp_path / "test")
    assert swapped.metrics["top1"] == 0
    torch.testing.assert_close(weights_of(swapped), weights_of(finished), rtol=0, atol=0)


def test_plain_weighs_all_images_alike(run_task, tmp_path):
    run = run_task(tmp_path, method="plain")
    scores = scores_of(run)
    assert (run.metrics["method"], set(scores["weight"].to_pylist())) == ("plain", {1})
    right = ["right" in source for source in scores["source"].to_pylist()]
    assert roc_auc_score(right, scores["score"]) > 0.8


def test_generalized_learns_base_classes_and_otherwise_leaves_them_out(run_task, task, tmp_path):
    metrics = run_task(tmp_path, test=task / "everything", generalized=True).metrics
    assert (metrics["classes"], metrics["images"], set(metrics["pairs"])) == (
        12,
        36,
        {"base", "novel"},
    )
    assert metrics["top1"] == pytest.approx((2 * metrics["base_top1"] + metrics["novel_top1"]) / 3)
    assert metrics["top1"] > 90
    metrics = run_task(tmp_path, test=task / "everything").metrics
    assert (metrics["classes"], metrics["images"], "base_top1" in metrics) == (4, 12, False)
    assert any("24 test images are of base classes" in note for note in metrics["notes"])


def test_clean_images_train_and_several_web_sources_are_all_scored(
    run_task, task, tmp_path, write_classes
):
    clean = write_classes(tmp_path / "clean", [7], 12)
    val = write_classes(tmp_path / "val", [0, 7], 3, seed=9)
    copy = shutil.copytree(task / "web", tmp_path / "copy")
    run = run_task(tmp_path / "run", web=[task / "web", copy], clean=clean, val=val)
    scores = scores_of(run).to_pydict()
    assert (
        len(set(scores["id"]))
        == len(set(zip(scores["input"], scores["source"], strict=True)))
        == 192
    )
    assert (run.metrics["classes"], run.metrics["val"]["top1"]) == (5, 100)


def test_each_switch_of_fine_tuning_changes_the_model(run_task, tmp_path):
    quick = {
        "finetune": True,
        "epochs": 1,
        "simnet__epochs": 1,
        "simnet__warmup_epochs": 1,
        "simnet__head_steps": 5,
    }
    changes = [
        {},
        {"method": "plain"},
        {"simtrans__graph": False},
        {"simtrans__weights": False},
        {"simtrans__unit_features": False},
        {"simtrans__graph_features": "live"},
        {"simnet__adversarial": False},
        {"simnet__warmup": "none"},
        {"simnet__warmup": "base"},
        {"simnet__epochs": 0},
        {"simnet__head_steps": 0, "simnet__init": "random"},
        {"network__batch_statistics": True},
        {"generalized": True},
    ]
    stems = [
        weights_of(run_task(tmp_path, **quick | change))["backbone.net.conv1.0.weight"]
        for change in changes
    ]
    assert len({stem.numpy().tobytes() for stem in stems}) == len(changes)
    neither = run_task(tmp_path, **quick, simtrans__graph=False, simtrans__weights=False)
    assert torch.equal(weights_of(neither)["backbone.net.conv1.0.weight"], stems[1])


def test_an_interrupted_run_resumes_to_the_same_model(run_task, tmp_path, monkeypatch):
    from weakshot.jobs.output.curves import CurveWriter

    options = {"finetune": True, "epochs": 4, "method": "plain", "engine__checkpoint_seconds": 0}
    whole = run_task(tmp_path / "whole", **options)

    def interrupt(self, stage, step, scalars):
        if step == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(CurveWriter, "add", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_task(tmp_path / "cut", **options)
    resumed = run_task(tmp_path / "cut", **options)
    assert resumed.metrics["stages"]["train classifier"]["images"] == 2 * 64
    assert not list(resumed.out.rglob("checkpoint*"))
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), rtol=0, atol=0)


def test_a_model_serves_as_the_backbone_of_another_run(finished, run_task, tmp_path):
    run = run_task(tmp_path, backbone=finished.out / "model", network__pretrained=True)
    assert np.array_equal(scores_of(run)["score"], scores_of(finished)["score"])


def test_users_names_stay_text_and_no_file_goes_uncounted(run_task, tmp_path, write_classes):
    web = write_classes(tmp_path / "web", [0, 1], 3)
    (web / "kind0").rename(web / "<script>alert(1)[bold]")
    (web / "kind1").rename(web / "=1+1")
    (web / "=1+1" / "right0.jpg").rename(web / "=1+1" / '"><img src=x>.jpg')
    (web / "=1+1" / "<b>.jpg").write_text("<html>")
    run = run_task(tmp_path / "run", web=web, test=None)
    with (run.out / "skipped.csv").open(newline="") as file:
        (row,) = csv.DictReader(file)
    assert row == {
        "source": "'=1+1/<b>.jpg",
        "reason": "not an image, but a web page",
        "input": str(web),
    }
    assert len(scores_of(run)) == 6
    page = (run.out / "report.html").read_text()
    assert "&lt;script&gt;alert(1)[bold]" in page
    assert not any(
        text in page for text in ("<script>alert", "<img src=x", "<b>.jpg", "http://", "https://")
    )
    assert page.count('src="data:image/webp') == 6


def test_the_report_shows_each_classs_extremes(finished):
    page = (finished.out / "report.html").read_text()
    table = scores_of(finished).sort_by("score").to_pylist()
    for name, section in zip(
        ["kind0", "kind1", "kind2", "kind3"], page.split("<section ")[1:], strict=True
    ):
        sources = [row["source"] for row in table if row["label"] == name]
        highest, lowest = section.split(">worst<")
        assert highest.split('title="')[1].startswith(sources[-1])
        assert lowest.split('title="')[1].startswith(sources[0])


def test_a_file_that_could_not_be_read_is_tried_again(run_task, task, tmp_path, monkeypatch):
    read_bytes = Path.read_bytes

    def failing(path):
        if path.name == "right9.jpg":
            raise OSError(errno.EIO, "Input/output error")
        return read_bytes(path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", failing)
        assert run_task(tmp_path, method="plain").metrics["web_images"] == 92
    assert run_task(tmp_path, method="plain").metrics["web_images"] == 96
    assert not redone(run_task(tmp_path / "again", method="plain", store=tmp_path / "store"))
