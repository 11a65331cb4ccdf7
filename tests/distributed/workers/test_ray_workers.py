"""Two real Ray Train workers on DeepSpeed against the in-process loop. They share one cluster."""

import gc
import json
import os
import signal
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch

import weakshot
from weakshot.core.errors import UsageError
from weakshot.core.models.backbones import Backbone, BackboneSpec
from weakshot.core.models.classifier import ClassifierHead, Network
from weakshot.core.models.simnet import SimNetHead
from weakshot.core.objectives.classification import Classification
from weakshot.core.objectives.similarity import Similarity
from weakshot.core.progress import Event
from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.settings import SimNetSettings, TrainSettings
from weakshot.data_pipes.loader import feature_files
from weakshot.data_pipes.loader.feature_cache import FeatureCache
from weakshot.data_pipes.loader.features import write_features
from weakshot.data_pipes.loader.samplers import ClassBatches, Lanes
from weakshot.data_pipes.loader.streams import Images, Stream
from weakshot.data_pipes.settings import AugmentSettings
from weakshot.data_pipes.storage.weights import WEIGHTS, load_tensors
from weakshot.distributed.settings import EngineSettings
from weakshot.distributed.tasks.features import store_features
from weakshot.distributed.training.loop import Trainer, Training, train
from weakshot.distributed.workers.base import IN_PROCESS
from weakshot.distributed.workers.launch import open_workers
from weakshot.jobs.inference import predict

pytestmark = [
    pytest.mark.ray,
    pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs or none"),
]
WIDTHS = {"resnet18": 512, "test_resnet": 96}
# One step of SGD at rate 1 moves each weight by exactly its gradient.
GRADIENT = {"optimizer": "sgd", "lr": 1, "backbone_lr": 1, "weight_decay": 0}


@pytest.fixture(scope="module")
def workers():
    from ray import cloudpickle

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with closing(open_workers(2, None)) as workers:
        yield workers


def backbone(name):
    options = {"zero_init_last": False}  # Or most gradients would be zero.
    return Backbone(BackboneSpec(name, 32, 1, [0.5] * 3, [0.25] * 3, options, WIDTHS[name]))


def classification(name, settings):
    head = ClassifierHead(WIDTHS[name], 4)
    torch.nn.init.normal_(head.linear.weight, std=0.05)
    teacher = Network(backbone("test_resnet"), SimNetHead(torch.zeros(96), 16))
    return Classification(Network(backbone(name), head), settings, teacher)


def similarity(name, settings):
    head = SimNetHead(torch.zeros(WIDTHS[name]), settings.hidden)
    return Similarity(Network(backbone(name), head), settings, 0)


def make_training(kind, name, images, folder, steps, options, **engine):
    """Batches of 7 and 9 images, and 15 pairs, so that the two ranks' shares differ."""
    labels = images.labels(images.classes)

    def stream(sampler, purpose):
        weights = {"weights": np.linspace(0, 2, len(images), dtype=np.float32)}
        return Stream(Images(images, AugmentSettings(), 0, purpose), labels, sampler, weights)

    if kind == "classifier":
        build = partial(classification, name, TrainSettings(**options))
        streams = {"train": stream(Lanes([s.count for s in images.shards], 7, 0), "train")}
    else:
        build = partial(
            similarity, name, SimNetSettings(hidden=24, adversarial_pairs=15, beta=1, **options)
        )
        streams = {
            key: stream(ClassBatches(labels, 9, 3, 0, key), key) for key in ("base", "novel")
        }
    settings = EngineSettings(**{"precision": "float32"} | engine)
    return Training(build, streams, steps, kind, folder, settings, image_size=32)


def change(training, on):
    """How training on these workers moves each tensor of the network."""
    torch.manual_seed(training.seed)
    start = getattr(training.build(), training.keep).state_dict()
    on.together(partial(train, training))
    return {
        key: (value - start[key]).double()
        for key, value in load_tensors(training.folder / WEIGHTS).items()
    }


def assert_same_change(got, wanted, tolerance):
    assert sum(bool(value.any()) for value in wanted.values()) > len(wanted) / 3
    for key, value in wanted.items():
        assert (got[key] - value).norm() <= tolerance * value.norm() + 1e-6, key


def report_process(item, worker):
    worker.report(Event(item))
    return item * item, os.getpid(), worker.world.size


def fail_on_rank_one(worker):
    if worker.world.rank == 1:
        raise UsageError("rank 1 objects")
    worker.world.sum(torch.ones(1, device=worker.world.device))


def test_a_group_that_fails_gives_back_its_share_of_a_cluster(workers):
    """Or a search's next trial would wait for ever."""
    import ray

    from weakshot.distributed.workers.ray_workers import RayWorkers

    workers.close()
    share = RayWorkers(2, None, 0, cluster=workers.cluster)
    with closing(share), pytest.raises(UsageError, match="rank 1 objects"):
        share.together(fail_on_rank_one)
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


def test_a_map_goes_on_after_a_worker_is_killed(workers, tmp_path):
    work = partial(square_or_die_once, tmp_path / "died")
    assert workers.map(work, range(7)) == [item * item for item in range(7)]
    assert (tmp_path / "died").exists()


def test_a_map_runs_on_actors_then_on_the_training_group(workers):
    for _ in ("actors", "group", "group again"):
        events = []
        squares, processes, counts = zip(
            *workers.map(report_process, range(9), events.append), strict=True
        )
        assert squares == tuple(item * item for item in range(9))
        assert sorted(event.images for event in events if not event.peak) == list(range(9))
        assert os.getpid() not in processes
        assert set(counts) == {1}
        assert workers.together(lambda worker: (worker.world.size, worker.deepspeed)) == (2, True)
    assert workers.together(lambda worker: os.environ["HOME"]) == os.environ["HOME"]


def test_relevance_does_not_depend_on_the_workers(workers, tmp_path):
    from weakshot.jobs.config.loading import load_config
    from weakshot.jobs.output.display import Display
    from weakshot.jobs.run.plan import plan_run
    from weakshot.jobs.run.run import execute

    rng, quiet, tables = np.random.default_rng(0), Display(quiet=True), []
    for role, sizes in (("web", [3000, 1500, 700, 60]), ("clean", [3] * 4)):
        labels = np.repeat(range(4), sizes)
        features = rng.normal(size=(len(labels), 16)) + 2 * np.eye(16)[labels]
        np.savez(tmp_path / f"{role}.npz", features=features, labels=labels)
    for on in (IN_PROCESS, workers):
        flags = {role: tmp_path / f"{role}.npz" for role in ("web", "clean")}
        config = load_config(
            None, flags | {"out": tmp_path / str(on.count), "epochs": 1}, {"method": "simnoipro"}
        )
        run = execute(plan_run(config, quiet), quiet, on)
        assert (run.metrics["method"], "find neighbours" in run.metrics["stages"]) == (
            "simnoipro",
            True,
        )
        tables.append(pq.read_table(run.out / "scores.parquet").sort_by("id"))
    assert tables[1]["score"].to_numpy() == pytest.approx(tables[0]["score"].to_numpy(), abs=1e-3)


@pytest.mark.parametrize("kind", ["classifier", "simnet"])
def test_two_workers_give_one_workers_gradients_on_resnet18(workers, packed, tmp_path, kind):
    make = partial(make_training, kind, "resnet18", packed, steps=1, options=GRADIENT)
    wanted = change(make(tmp_path / "one"), IN_PROCESS)
    for zero in (0, 1, 2):
        assert_same_change(change(make(tmp_path / str(zero), zero=zero), workers), wanted, 2e-4)


def without_relus(settings):
    """DINOv2, whose mask token gets no gradient."""
    options = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
    spec = BackboneSpec("dinov2", 32, 1, [0.5] * 3, [0.25] * 3, options, 16, "transformers")
    objective = Classification(Network(Backbone(spec), ClassifierHead(16, 4)), settings)
    torch.nn.init.ones_(objective.classifier.backbone.net.model.embeddings.mask_token)
    return objective


def test_zero_follows_one_worker_over_many_steps_where_no_relu_can_flip(workers, packed, tmp_path):
    """With ReLUs, one that rounding puts on the other side of zero sets two runs apart."""
    build = partial(without_relus, TrainSettings(weight_decay=1))

    def moved(on, zero):
        folder = tmp_path / f"{on.count}-{zero}"
        training = make_training("classifier", "test_resnet", packed, folder, 12, {}, zero=zero)
        engine = replace(training.engine, checkpoint_seconds=0)
        found = change(replace(training, build=build, engine=engine), on)
        # Softmax ignores the keys' bias, so its gradient is rounding error, which AdamW scales up.
        return {key: value for key, value in found.items() if not key.endswith("key.bias")}

    wanted = moved(IN_PROCESS, 0)
    for zero in (0, 1, 2):
        assert_same_change(moved(workers, zero), wanted, 1e-3)


def time_limit_of_gradients(training, worker):
    with ExitStack() as stack:
        engine = Trainer(training, worker, stack).engines["classifier"]._engine
        return engine.optimizer.dp_process_group._get_backend(worker.world.device).options._timeout


def test_deepspeeds_collectives_have_our_time_limit(workers, packed, tmp_path):
    training = make_training("classifier", "test_resnet", packed, tmp_path, 1, {}, zero=1)
    assert workers.together(partial(time_limit_of_gradients, training)).total_seconds() == 600


def test_bfloat16_follows_float32(workers, packed, tmp_path):
    make = partial(make_training, "classifier", "test_resnet", packed, steps=1, options=GRADIENT)
    wanted = change(make(tmp_path / "one"), IN_PROCESS)
    got = change(make(tmp_path / "two", precision="bfloat16"), workers)
    got, wanted = (torch.cat([value.flatten() for value in run.values()]) for run in (got, wanted))
    assert 1e-4 < (got - wanted).norm() / wanted.norm() < 0.1


def values_left_behind(training, worker):
    def held():
        found = [value for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]
        return {id(tensor): tensor.numel() for tensor in found}

    before = held()
    train(training, worker)
    return sum(count for key, count in held().items() if key not in before)


@pytest.mark.parametrize("zero", [None, 0, 2])
def test_a_finished_training_holds_no_tensor(workers, packed, tmp_path, zero):
    training = make_training("simnet", "test_resnet", packed, tmp_path, 1, {}, zero=zero or 0)
    on = IN_PROCESS if zero is None else workers
    assert on.together(partial(values_left_behind, training)) < 1000


def train_compiled(training, worker):
    """Traces the backbones as torch.compile does, but spares the minutes of generating code."""
    from torch._dynamo.backends.debugging import aot_eager

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return aot_eager(graph, inputs)

    with torch.compiler.set_stance(force_backend=backend):
        train(training, worker)
    return len(graphs)


def test_compiled_backbones_give_the_same_gradients(workers, packed, tmp_path):
    make = partial(make_training, "classifier", "test_resnet", packed, steps=1, options=GRADIENT)
    change(make(tmp_path / "plain"), IN_PROCESS)
    assert workers.together(partial(train_compiled, make(tmp_path / "traced", compile=True))) > 0
    got, wanted = (load_tensors(tmp_path / name / WEIGHTS) for name in ("traced", "plain"))
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4)


def stop_after_three_steps(training, worker):
    """Leaves the checkpoint of step 3 behind, on every rank alike."""

    def build():
        objective = training.build()
        phases = objective.phases

        def until_three(step, batches, world):
            if step == 3:
                raise InterruptedError
            return phases(step, batches, world)

        objective.phases = until_three
        return objective

    with pytest.raises(InterruptedError):
        train(replace(training, build=build), worker)


@pytest.mark.parametrize(
    ("kind", "optimizer", "zero"),
    [("classifier", "adamw", 2), ("classifier", "sgd", 0), ("simnet", "sgd", 1)],
)
def test_a_checkpoint_resumes_on_another_number_of_workers(
    workers, packed, tmp_path, kind, optimizer, zero
):
    options = {"optimizer": optimizer, "lr": 1e-3, "backbone_lr": 1e-4}
    make = partial(
        make_training,
        kind,
        "test_resnet",
        packed,
        steps=6,
        options=options,
        zero=zero,
        checkpoint_seconds=0,
    )
    wanted = change(make(tmp_path / "whole"), IN_PROCESS)
    for name, first, second in (("up", IN_PROCESS, workers), ("down", workers, IN_PROCESS)):
        first.together(partial(stop_after_three_steps, make(tmp_path / name)))
        assert (tmp_path / name / "checkpoint-0000000003.safetensors").exists()
        assert_same_change(change(make(tmp_path / name), second), wanted, 5e-3)


def test_a_whole_run_agrees_with_one_worker_and_counts_each_test_image_once(
    workers, task, tmp_path
):
    from weakshot.jobs.config.loading import load_config
    from weakshot.jobs.output.display import Display
    from weakshot.jobs.run.plan import plan_run
    from weakshot.jobs.run.run import execute

    flags = {role: task / role for role in ("web", "base", "test")}
    settings = {
        **{"backbone": "test_resnet", "image_size": 32, "finetune": True, "epochs": 2},
        **{"method": "simtrans", "report.baselines": False},
        **{"network.pretrained": False, "engine.precision": "float32"},
        "train": {"batch_size": 21, "optimizer": "sgd"},
        "simnet": {"hidden": 32, "head_steps": 10, "batch_size": 25, "optimizer": "sgd"},
    }
    quiet, runs = Display(quiet=True), []
    for on in (IN_PROCESS, workers):
        config = load_config(None, flags | {"out": tmp_path / str(on.count)}, settings)
        runs.append(execute(plan_run(config, quiet), quiet, on))
    one, two = (pq.read_table(run.out / "scores.parquet").sort_by("id") for run in runs)
    assert two["score"].to_numpy() == pytest.approx(one["score"].to_numpy(), abs=5e-3)
    assert [run.metrics["images"] for run in runs] == [20, 20]  # One shard, for two workers.
    assert runs[0].metrics["top1"] == runs[1].metrics["top1"]


def test_auto_on_two_workers_agrees_with_one(workers, tmp_path, monkeypatch):
    from weakshot.jobs.config.loading import load_config
    from weakshot.jobs.output.display import Display
    from weakshot.jobs.run.plan import plan_run
    from weakshot.jobs.run.run import execute

    monkeypatch.setattr("weakshot.distributed.tasks.rows.MIN_TASK_ROWS", 100)
    in_parts = replace(CONSTANTS, part_rows=200, min_part_rows_per_class=30)
    monkeypatch.setattr("weakshot.core.scoring.auto.parts.CONSTANTS", in_parts)
    rng, sets = np.random.default_rng(0), {}
    centres = rng.normal(size=(9, 16))
    for role, count, wrong in (("web", 500, 0.3), ("clean", 15, 0)):
        labels, sets[role] = np.arange(count) % 5, tmp_path / f"{role}.npz"
        shown = np.where(rng.random(count) < wrong, rng.integers(9, size=count), labels)
        np.savez(sets[role], features=centres[shown] + rng.normal(size=(count, 16)), labels=labels)
    quiet, scores = Display(quiet=True), []
    for on in (IN_PROCESS, workers):
        settings = {"out": tmp_path / str(on.count), "epochs": 1, "report.estimate": False}
        run = execute(plan_run(load_config(None, sets, settings), quiet), quiet, on)
        scores.append(pq.read_table(run.out / "scores.parquet").sort_by("id")["score"].to_numpy())
    assert scores[1] == pytest.approx(scores[0], abs=0.01)


def square_or_die_once(marker, item, worker):
    if item == 3 and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return item * item


def train_or_die_once(training, worker):
    def build():
        objective, marker = training.build(), training.folder / "died"
        phases = objective.phases

        def fatal(step, batches, world):
            if world.rank == 1:
                while step == 3 and not [*training.folder.glob("checkpoint-*3.safetensors")]:
                    time.sleep(0.01)  # It is written in the background.
                square_or_die_once(marker, step, worker)
            return phases(step, batches, world)

        objective.phases = fatal
        return objective

    return train(replace(training, build=build), worker)


def test_training_goes_on_after_a_worker_is_killed(workers, packed, tmp_path):
    options = {"optimizer": "sgd", "lr": 1e-3, "backbone_lr": 1e-4}
    make = partial(make_training, "classifier", "test_resnet", packed, steps=6, options=options)
    whole, events = IN_PROCESS.together(partial(train, make(tmp_path / "whole"))), []
    cut = make(tmp_path / "cut", checkpoint_seconds=0)
    assert workers.together(partial(train_or_die_once, cut), events.append).seen == whole.seen
    assert (cut.folder / "died").exists()
    assert [event.step for event in events if event.scalars and not event.earlier] == [*range(1, 7)]
    assert sum(event.images for event in events) == 6 * 7
    got, wanted = (load_tensors(tmp_path / name / WEIGHTS) for name in ("cut", "whole"))
    torch.testing.assert_close(got, wanted)


def without_pairs(name, settings):
    return Classification(classification(name, settings).classifier, settings)


@pytest.mark.parametrize(("zero", "pairs"), [(0, False), (1, False), (2, False), (2, True)])
def test_micro_batches_give_the_whole_batchs_gradient(workers, packed, tmp_path, zero, pairs):
    """The ranks have 3 and 4 images, so only one of them accumulates."""

    def make(name, **engine):
        made = make_training(
            "classifier", "test_resnet", packed, tmp_path / name, 2, options, **engine
        )
        alone = partial(without_pairs, "test_resnet", TrainSettings(**options))
        return made if pairs else replace(made, build=alone)

    options = GRADIENT | {"lr": 0.01, "backbone_lr": 0.01}
    wanted = change(make("whole"), IN_PROCESS)
    assert_same_change(change(make("one", micro_batch=2), IN_PROCESS), wanted, 0.01)
    assert_same_change(change(make("two", micro_batch=3, zero=zero), workers), wanted, 0.01)


def test_workers_write_the_features_that_one_process_would(workers, packed, tmp_path, monkeypatch):
    monkeypatch.setattr(feature_files, "PART_VALUES", 3 * 40)
    keys, cache = packed.column("content"), FeatureCache(tmp_path / "cache")
    values = np.random.default_rng(0).normal(size=(len(keys), 3)).astype(np.float16)
    for rows in np.array_split(np.random.default_rng(0).permutation(len(keys)), 5):
        cache.add(keys[rows], values[rows])
    store_features(workers, tmp_path / "a" / "name", packed, cache, 3)
    write_features(tmp_path / "b", packed, [values], 3, "name")
    files = [sorted(folder.iterdir()) for folder in (tmp_path / "a" / "name", tmp_path / "b")]
    assert len(files[0]) == 5
    assert [*map(Path.read_bytes, files[0])] == [*map(Path.read_bytes, files[1])]


def test_workers_predict_what_one_process_does(workers, command, task, tmp_path, monkeypatch):
    tiny = {"backbone": "test_resnet", "image_size": 32, "network.pretrained": False, "workers": 1}
    finished = weakshot.run(
        web=task / "web", out=tmp_path / "run", method="plain", epochs=2, settings=tiny
    )
    assert command("predict", finished.out, task / "test", "--out", tmp_path / "one.csv")[0] == 0
    monkeypatch.setattr(predict, "TASK_IMAGES", 3)
    monkeypatch.setattr(predict, "TASKS_AT_ONCE", 2)
    monkeypatch.setattr(predict, "open_workers", lambda *_: workers)
    monkeypatch.setattr(workers, "close", lambda: None)  # Other tests share them.
    assert command("predict", finished.out, task / "test", "--out", tmp_path / "two.csv")[0] == 0
    one, two = (
        pyarrow.csv.read_csv(tmp_path / name).to_pydict() for name in ("one.csv", "two.csv")
    )
    assert (two["source"], two["label"]) == (one["source"], one["label"])
    assert two["probability"] == pytest.approx(one["probability"], abs=1e-4)


def test_baselines_on_two_workers_give_one_workers_weights(
    workers, command, miniatures, tmp_path, monkeypatch
):
    """DivideMix mixes across ranks, and SOMNet and NLNL remember their images."""
    from weakshot.benchmarks.fixtures.miniatures import SMALL
    from weakshot.jobs.reproduce.trial import RunExecutor

    rows = {name: {"method": name} for name in ("dividemix", "somnet", "nlnl")}
    recipe = {"title": "t", "paper": "simtrans", "dataset": "cub", "rows": rows, "ours": []}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe))
    settings = {"network.batch_statistics": False, "engine.precision": "float32"}
    settings |= {"train.batch_size": 18, "engine.decoder": "torchvision", "epochs": 3}
    words = ["reproduce", tmp_path / "r.yaml", "--data", miniatures / "features", *SMALL]
    words += ["--backbone=test_resnet", "--workers=1"]
    words += [f"--set={name}={value}" for name, value in settings.items()]
    assert command(*words, "--out", tmp_path / "1")[0] == 0
    monkeypatch.setattr(RunExecutor, "__call__", lambda it, t, w: it.lead(t, workers, w.report))
    assert command(*words, "--out", tmp_path / "2")[0] == 0
    stages = sorted(tmp_path.glob("1/store/classifier/*"))
    assert len(stages) == 7
    compared = 0
    for alone in stages:
        if (shared := tmp_path / "2/store/classifier" / alone.name).exists():
            one, two = (load_tensors(folder / WEIGHTS) for folder in (alone, shared))
            assert max((one[name] - two[name]).abs().max() for name in one) < 1e-4
            compared += json.loads((shared / "done.json").read_text())["workers"] == 2
    assert compared >= 5


def write_on_rank_one(folder, worker):
    if worker.world.rank == 1:
        (folder / "result").write_bytes(b"")
    worker.world.sum(torch.ones(1, device=worker.world.device))


def test_an_error_on_one_rank_reaches_the_driver_and_stops_ray(workers):
    """The error is that a worker refuses to write, since the driver's lease is not there."""
    import ray

    from weakshot.data_pipes.storage.locks import LeaseLost, locked
    from weakshot.data_pipes.storage.remote import Remote

    folder = Remote("memory://run")  # Each process has its own, so a worker finds no lease in it.
    with locked(folder / "lock", print), pytest.raises(LeaseLost):
        workers.together(partial(write_on_rank_one, folder))
    assert not ray.is_initialized()
    assert "RAY_AUTH_TOKEN" not in os.environ
