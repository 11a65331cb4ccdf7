"""Real Ray workers whose room, GPUs or collectives fail. They share one embedded cluster."""

import os
import sys
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

pytestmark = [
    pytest.mark.ray,
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs GPUs that exist only for Ray"),
]


@pytest.fixture(scope="module")
def with_gpus():
    """Ray believes in two GPUs, as on a node whose driver is broken."""
    from ray import cloudpickle

    from weakshot.distributed.cluster.connect import connect

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with connect(2, None, 2) as cluster:
        yield replace(cluster, threads=1)


@pytest.fixture
def workers(with_gpus, tmp_path):
    """Two CPU workers that take the cluster for a shared one."""
    from weakshot.distributed.workers.ray_workers import RayWorkers

    cluster = replace(with_gpus, gpu=False, scratch=None)
    with closing(RayWorkers(2, None, 10, tmp_path / "logs", cluster=cluster)) as ray_workers:
        yield ray_workers


@pytest.mark.parametrize("how", ["together", "alone", "map"])
def test_a_worker_that_cannot_use_its_gpu_says_so_and_does_no_work(with_gpus, tmp_path, how):
    from weakshot.distributed.workers.ray_workers import RayWorkers

    def work(*_):
        (tmp_path / "worked").touch()

    launch = getattr(RayWorkers(1, None, 10, cluster=with_gpus), how)
    with pytest.raises(OSError, match=r"was given a GPU that torch .* cannot use: \w"):
        launch(work, [0]) if how == "map" else launch(work)
    assert not (tmp_path / "worked").exists()


def warnings_in(caplog):
    return [r.getMessage() for r in caplog.records if r.levelname == "WARNING"]


def sum_until_halted(folder, worker):
    """As the training loop does: every rank learns of a halt at the same step."""
    from weakshot.core.progress import Event
    from weakshot.distributed.runtime import signals

    worker.report(Event(note=f"on {worker.world.size}"))
    while worker.world.size == 1:
        if signals.asked.wait(0.05):
            (folder / "saved").touch()
            signals.stop()
    return worker.world.sum(torch.ones(1)).item()


def fill_the_gpu(worker):
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.fixture
def give_back(with_gpus, monkeypatch):
    """Takes all cores but one, until it is called."""
    import ray

    monkeypatch.setattr("weakshot.distributed.cluster.placement.STABLE_SECONDS", 1)
    taken = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"] - 1}])
    assert taken.wait(60)
    return partial(ray.util.remove_placement_group, taken)


def test_a_group_starts_with_fewer_and_grows_at_a_checkpoint(workers, give_back, tmp_path, caplog):
    import ray

    notes = []

    def listen(event):
        notes.extend(filter(None, [event.note]))
        if event.note == "on 1":
            give_back()

    assert workers.together(partial(sum_until_halted, tmp_path), listen) == 2
    assert (notes, (tmp_path / "saved").exists()) == (["on 1", "on 2"], True)
    assert [text[:36] for text in warnings_in(caplog)] == [
        f"Training goes on with {count} of 2 workers" for count in (1, 2)
    ]
    workers.close()  # A group that ends well gives its room back, or a next trial would wait.
    assert {room["state"] for room in ray.util.placement_group_table().values()} == {"REMOVED"}


def test_other_groups_save_and_free_their_room_when_one_is_lost(workers, tmp_path):
    import ray

    from weakshot.distributed.workers.failures import WorkerLost

    def lead(item, group, report):
        if (tmp_path / "saved").exists():
            return item, {room["state"] for room in ray.util.placement_group_table().values()}
        if item == "trains":
            group.together(
                partial(sum_until_halted, tmp_path),
                lambda event: event.note and (tmp_path / "began").touch(),
            )
        while not (tmp_path / "began").exists():
            time.sleep(0.1)
        raise WorkerLost("gone")

    found = workers.map_groups(lead, ["trains", "fails"], [1, 1])
    assert found == [("trains", {"REMOVED"}), ("fails", {"REMOVED"})]


def test_a_batch_too_large_for_fewer_gpus_waits_for_more(workers, give_back, monkeypatch):
    def warn(text):
        if "room for 2 workers" in text:
            raise InterruptedError

    monkeypatch.setattr("weakshot.distributed.cluster.placement._QUIET_SECONDS", 2)
    monkeypatch.setattr("weakshot.distributed.cluster.placement.logger.warning", warn)
    with pytest.raises(InterruptedError):
        workers.together(fill_the_gpu)
    give_back()


def test_a_cluster_without_nodes_is_not_waited_for_without_end(with_gpus, monkeypatch):
    from weakshot.distributed.workers.ray_workers import RayWorkers

    monkeypatch.setattr("weakshot.distributed.cluster.capacity.SHORTAGE_SECONDS", 0.5)
    too_large = replace(with_gpus, threads=10_000, scratch=None)
    with pytest.raises(TimeoutError, match="without room for 1 worker"):
        RayWorkers(2, None, 10, cluster=too_large).together(print)
    with pytest.raises(TimeoutError, match="without room for 1 worker"):
        RayWorkers(2, None, 10, cluster=too_large).map(print, [0])


def test_the_probe_outlives_a_node_that_ray_still_listed(with_gpus, monkeypatch):
    import ray

    from weakshot.distributed.cluster import capacity, probe

    (head,) = capacity.live_nodes()
    listings = iter([[head, head | {"NodeID": ray.NodeID.from_random().hex()}]])
    monkeypatch.setattr(capacity, "obtain", lambda *_, **__: "CPU")
    monkeypatch.setattr(capacity, "live_nodes", lambda: next(listings, [head]))
    answer = probe.answer({"inputs": [], "outputs": [], "workers": 1, "gpus": False, "grows": True})
    assert (answer["head"]["id"], answer["others"], answer["refusal"]) == (head["NodeID"], [], None)


def hang_on_rank_one(worker):
    if worker.world.rank == 1:
        os.write(1, b"host:1:1 [0] NCCL WARN NET/IB : Got completion with error 12\n")
        time.sleep(600)
    worker.world.sum(torch.ones(1))


def test_a_collective_times_out_is_tried_once_more_and_keeps_its_logs(
    workers, tmp_path, monkeypatch
):
    monkeypatch.setenv("WEAKSHOT_COLLECTIVE_TIMEOUT", "6")
    with pytest.raises(OSError, match=r"collective failed.*rank 1 .*NET/IB.*doctor") as error:
        workers.together(hang_on_rank_one)
    assert "memory" not in str(error.value)
    logs = sorted(tmp_path.glob("logs/*"))
    assert (len(logs), str(logs[-1]) in str(error.value)) == (2, True)
    assert "Timed out" in logs[-1].read_text().partition("==== rank 0")[2]


@pytest.mark.parametrize(
    ("states", "log", "headline"),
    [
        (["dead", "dead"], "Watchdog caught collective operation timeout", "A collective failed"),
        (["dead", "dead"], "ncclSystemError: System call failed", "A collective failed"),
        (["dead", "dead"], "ncclRemoteError: remote process exited", "A worker was lost"),
        (["running", "unreachable"], "", "A collective failed"),
        (["running", "lost with its node"], "ncclSystemError", "The node at 10.0.0.1 was lost"),
    ],
)
def test_nccls_aborts_are_told_from_losses(states, log, headline):
    from weakshot.distributed.workers.failures import UNREACHABLE, Diagnosis, Finding, WorkerProcess

    states = [state.replace("unreachable", UNREACHABLE) for state in states]
    findings = [
        Finding(WorkerProcess(f"rank {rank}", "", f"10.0.0.{rank}", 1, []), state, log)
        for rank, state in enumerate(states)
    ]
    assert Diagnosis(OSError(), findings).headline().startswith(headline)


def test_the_driver_leaves_the_gpu_to_a_worker_that_has_leased_it(
    with_gpus, cuda, monkeypatch, tmp_path
):
    """On simulated CUDA in the driver and in the workers."""
    import numpy as np

    from weakshot.distributed.workers import worker_process
    from weakshot.distributed.workers.ray_workers import RayWorkers
    from weakshot.jobs.config.loading import load_config
    from weakshot.jobs.output.display import Display
    from weakshot.jobs.run.plan import plan_run
    from weakshot.jobs.run.run import execute

    support = str(Path(__file__).parents[2] / "support")

    class SimulatingActor(worker_process.MapActor):
        def start(self):
            sys.path.append(support)
            self.simulation = __import__("simulated_cuda").simulated_cuda()
            self.simulation.__enter__()
            super().start()

    monkeypatch.setattr(worker_process, "MapActor", SimulatingActor)
    rng, quiet, labels = np.random.default_rng(0), Display(quiet=True), np.arange(90) % 3
    sets = {role: tmp_path / f"{role}.npz" for role in ("web", "test")}
    for file in sets.values():
        np.savez(file, features=rng.normal(size=(90, 8)) + 9 * np.eye(8)[labels], labels=labels)
    config = load_config(None, sets | {"out": tmp_path / "run", "epochs": 2})
    with closing(RayWorkers(1, None, 0, cluster=with_gpus)) as workers:
        metrics = execute(plan_run(config, quiet), quiet, workers).metrics
    on_gpu = {name for name, stage in metrics["stages"].items() if "peak_gpu_memory_gib" in stage}
    assert (metrics["top1"], on_gpu, cuda.peak) == (100, {"find neighbours", "train classifier"}, 0)


def test_a_group_that_cannot_start_is_not_waited_for_without_end(workers, monkeypatch, caplog):
    """It comes last, since a group that is ended as it starts may keep its cores."""
    monkeypatch.setattr("weakshot.distributed.workers.pool.JOIN_SECONDS", 1)
    monkeypatch.setattr("weakshot.distributed.workers.pool._PARTING_SECONDS", 0)
    monkeypatch.setenv("WEAKSHOT_COLLECTIVE_TIMEOUT", "1")
    with pytest.raises(OSError, match="the ranks did not all start in 1 s"):
        workers.together(print)
    assert len(warnings_in(caplog)) == 1
