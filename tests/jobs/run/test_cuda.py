"""Whole jobs on CUDA, at the batch sizes that docs/guides/sizing.md recommends, against the CPU."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import weakshot
from weakshot.data_pipes.storage.files import read_table
from weakshot.data_pipes.storage.weights import WEIGHTS, load_tensors
from weakshot.distributed.training.loop import Trainer
from weakshot.jobs.methods import METHODS

pytestmark = pytest.mark.cuda

ON_A_GPU = {"train__batch_size": 256, "simnet__batch_size": 256, "engine__precision": "auto"}
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
VIT |= {"intermediate_size": 16, "image_size": 32}
FAMILIES = {
    "timm resnet": {"architecture": "test_resnet", "model_args": {"channels": [8, 8, 8, 16]}},
    "timm vit": {"architecture": "test_vit", "model_args": {"depth": 1}},
    "dinov2": {"model_type": "dinov2", **VIT},
    "vit": {"model_type": "vit", **VIT},
    "siglip": {"model_type": "siglip", "vision_config": VIT},
    "resnet": {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [16], "depths": [1]},
}


@pytest.fixture(autouse=True)
def steps(cuda, monkeypatch):
    """The devices of the steps taken. Past those that tune kernels, none may wait for CUDA."""
    take_step, devices = Trainer.take_step, []

    def without_waiting(trainer, step, meter):
        devices.append(next(trainer.objective.parameters()).device.type)
        if step < trainer.start.step + cuda.is_real:
            return take_step(trainer, step, meter)
        with cuda.no_waiting():
            return take_step(trainer, step, meter)

    monkeypatch.setattr(Trainer, "take_step", without_waiting)
    return devices


@contextmanager
def on_the_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        yield


def scores(run):
    return read_table(run.out / "scores.parquet").sort_by("id")["score"].to_numpy()


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    """300 web rows of 5 classes, a fifth of them wrong."""
    folder, rng = tmp_path_factory.mktemp("features"), np.random.default_rng(0)
    centres, sets = rng.normal(size=(20, 24)), {}
    for role, count, first in (("web", 300, 0), ("clean", 15, 0), ("test", 50, 0), ("base", 99, 9)):
        labels, sets[role] = first + np.arange(count) % (11 if first else 5), folder / f"{role}.npz"
        wrong = rng.random(count) < 0.2 * (role == "web")
        rows = centres[np.where(wrong, rng.integers(9, size=count), labels)]
        np.savez(sets[role], features=rows + rng.normal(0, 0.6, rows.shape), labels=labels)
    return sets


@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_the_cpus_scores(run_task, features, tmp_path, steps, method):
    options = features | ON_A_GPU | {"method": method, "epochs": 10, "backbone": None}
    options |= {"simnet__head_steps": 8, "relevance__steps": 20}
    found = run_task(tmp_path / "cuda", **options)
    assert set(steps) <= {"cuda"}
    assert found.metrics["stages"]["score"]["peak_gpu_memory_gib"] > 0
    with on_the_cpu():
        wanted = run_task(tmp_path / "cpu", **options)
    assert scores(found) == pytest.approx(scores(wanted), abs=0.02)
    assert found.metrics["top1"] == wanted.metrics["top1"]
    rows = np.load(features["test"])["features"]
    on_cuda, on_cpu = (
        weakshot.load(found.out, device=device_name) for device_name in (None, "cpu")
    )
    assert on_cuda.probabilities(rows) == pytest.approx(on_cpu.probabilities(rows), abs=1e-3)


def backbone_folder(folder, family):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(FAMILIES[family]))
    (folder / "preprocessor_config.json").write_text("{}")
    return str(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_fine_tuned_through_a_checkpoint_and_predicts(
    run_task, task, tmp_path, steps, monkeypatch, family
):
    backbone = backbone_folder(tmp_path / "backbone", family)
    options = ON_A_GPU | {"backbone": backbone, "method": "plain", "finetune": True, "epochs": 4}
    options |= {"store": tmp_path / "store", "engine__checkpoint_seconds": 0, "test": None}
    take_step = Trainer.take_step

    def die_at_step_two(trainer, step, meter):
        if step == 2:
            raise InterruptedError
        take_step(trainer, step, meter)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):  # noqa: PT012
        patch.setattr(Trainer, "take_step", die_at_step_two)
        run_task(tmp_path / "cut", **options)
    resumed = run_task(tmp_path / "cut", **options)
    assert steps == ["cuda"] * 4
    whole = run_task(tmp_path / "whole", **options | {"store": None})
    got, wanted = (load_tensors(run.out / "model" / WEIGHTS) for run in (resumed, whole))
    torch.testing.assert_close(got, wanted, atol=2e-3, rtol=0)
    images = sorted(task.glob("test/*/*"))
    on_cuda, on_cpu = (
        weakshot.load(whole.out, device=device_name) for device_name in (None, "cpu")
    )
    assert on_cuda.probabilities(images) == pytest.approx(on_cpu.probabilities(images), abs=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "auto", "report__baselines": True, "features__pca": 8},
        {"finetune": True, "simnet__warmup_epochs": 2, "engine__decoder": "torchvision"},
        {"finetune": True, "simtrans__graph_features": "live", "network__batch_statistics": True},
    ],
    ids=["auto", "simtrans", "simtrans, live"],
)
def test_a_job_goes_from_image_files_to_predictions(
    run_task, command, task, tmp_path, steps, options
):
    backbone = backbone_folder(tmp_path / "backbone", "timm resnet")
    options = ON_A_GPU | options | {"backbone": backbone, "epochs": 2, "simnet__head_steps": 3}
    run = run_task(tmp_path / "run", **options)
    assert set(steps) == {"cuda"}
    assert np.isfinite(scores(run)).all()
    assert command("predict", run.out, task / "test", "--out", tmp_path / "labels.csv")[0] == 0
    rows = [line.split(",") for line in (tmp_path / "labels.csv").read_text().splitlines()[1:]]
    top1 = 100 * np.mean([source.startswith(f"{label}/") for source, label, *_ in rows])
    assert (len(rows), top1) == (20, pytest.approx(run.metrics["top1"], abs=15))
