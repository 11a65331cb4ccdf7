import csv
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import weakshot


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_predictions_agree_with_the_runs_own_scores(run_task, task, tmp_path):
    import pyarrow.parquet as pq

    run = run_task(tmp_path, method="plain", finetune=True, epochs=3, engine__decoder="torchvision")
    scores, model = pq.read_table(run.out / "scores.parquet").to_pydict(), weakshot.load(run.out)
    probabilities = model.probabilities(task / "web" / source for source in scores["source"])
    # The score is the classifier's probability before the temperature.
    probabilities = probabilities.astype(float) ** run.metrics["calibration"]["temperature"]
    probabilities /= probabilities.sum(1, keepdims=True)
    given = probabilities[np.arange(96), [model.classes.index(label) for label in scores["label"]]]
    assert given == pytest.approx(scores["score"], abs=1e-3)


def test_a_model_loads_under_inference_mode(finished, task):
    images = sorted(task.glob("test/*/right0.jpg"))
    with torch.inference_mode():
        inside = weakshot.load(finished.out).probabilities(images)
    assert inside == pytest.approx(weakshot.load(finished.out).probabilities(images), abs=1e-4)


def test_the_command_reads_folders_packs_and_lone_files(command, finished, task, tmp_path):
    model, out = finished.out / "model", tmp_path / "out.csv"
    assert command("predict", model, task / "test", "--out", out)[0] == 0
    rows = rows_of(out)
    assert list(rows[0]) == ["source", "label", "probability", "none_of_these"]
    assert [row["label"] for row in rows] == [row["source"].split("/")[0] for row in rows]
    assert len(rows) == 20
    command("pack", task / "test", "--out", tmp_path / "pack")
    command("predict", model, tmp_path / "pack", "--out", out)
    from_pack = {row["source"]: float(row["probability"]) for row in rows_of(out)}
    assert from_pack == pytest.approx(
        {row["source"]: float(row["probability"]) for row in rows}, abs=1e-4
    )
    command("predict", model, task / "test" / "kind2" / "right0.jpg", "--out", out)
    assert [(row["source"], row["label"]) for row in rows_of(out)] == [("right0.jpg", "kind2")]


def test_bad_files_are_listed_and_an_all_bad_source_keeps_the_old_output(
    command, finished, task, tmp_path
):
    loose, out = tmp_path / "loose", tmp_path / "out.csv"
    loose.mkdir()
    shutil.copy(task / "test" / "kind1" / "right0.jpg", loose / "@SUM(A1).jpg")
    (loose / "empty.jpg").touch()
    assert "1 skipped" in command("predict", finished.out, loose, "--out", out)[1]
    assert rows_of(tmp_path / "out.skipped.csv") == [
        {"source": "empty.jpg", "reason": "empty file"}
    ]
    (loose / "@SUM(A1).jpg").unlink()
    assert command("predict", finished.out, loose, "--out", out)[0] == 2
    assert [(row["source"], row["label"]) for row in rows_of(out)] == [("'@SUM(A1).jpg", "kind1")]


def test_the_classifier_takes_paths_bytes_and_pillow_images(finished, task):
    model, path = weakshot.load(finished.out / "model"), task / "test" / "kind3" / "right1.jpg"
    table = model.predict([path, path.read_bytes(), Image.open(path)]).to_pydict()
    assert (table["source"], table["label"]) == ([str(path), "image 1", "image 2"], ["kind3"] * 3)
    assert (len(model.predict(str(path))), model.probabilities([]).shape) == (1, (0, 4))
    with pytest.raises(weakshot.UsageError, match="image 1: not an image"):
        model.predict([path, b"<html>"])


def test_a_missing_or_damaged_model_is_named(finished, tmp_path):
    with pytest.raises(weakshot.UsageError, match="holds no model"):
        weakshot.load(tmp_path)
    model = shutil.copytree(finished.out / "model", tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(weakshot.UsageError, match=r"model\.safetensors is missing or damaged"):
        weakshot.load(model)


def test_predict_replaces_only_its_own_unedited_files(command, finished, task, tmp_path):
    def predict(source):
        return command("predict", finished.out, source, "--out", out)

    out, skipped = tmp_path / "labels.csv", tmp_path / "labels.skipped.csv"
    spoilt = shutil.copytree(task / "test", tmp_path / "spoilt")
    (spoilt / "page.jpg").write_text("<html>")
    assert (predict(spoilt)[0], skipped.exists()) == (0, True)
    assert (predict(task / "test")[0], skipped.exists()) == (0, False)
    skipped.write_text("mine")
    assert predict(task / "test")[0] == 0
    assert f"1 skipped: {tmp_path / 'labels.skipped-2.csv'}" in predict(spoilt)[1]
    out.write_bytes(corrected := out.read_bytes().replace(b",kind1,", b",kind2,"))
    status, _, said = predict(task / "test")
    assert (status, "is not what this command last wrote" in said) == (2, True)
    assert (out.read_bytes(), skipped.read_text()) == (corrected, "mine")
