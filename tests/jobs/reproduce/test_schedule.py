import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from weakshot.benchmarks.fixtures.miniatures import SMALL
from weakshot.data_pipes.storage.weights import WEIGHTS, load_tensors
from weakshot.jobs.reproduce.costs import Cost
from weakshot.jobs.reproduce.schedule import plan_waves

HOUR = 3600


def run(**hours):
    return {name: Cost(name, HOUR * time, 0, workers=16) for name, time in hours.items()}


def sizes(waves):
    return [wave.workers for wave in waves]


def test_a_long_run_takes_the_idle_workers_as_far_as_its_batch_allows():
    assert sizes(plan_waves([run(a=14)], 8)) == [{0: 8}]
    assert sizes(plan_waves([run(a=14)], 64)) == [{0: 16}]
    assert sizes(plan_waves([run(a=0.001)], 64)) == [{0: 1}]
    assert sizes(plan_waves([run(a=14) | {"b": Cost("b", HOUR, 0, workers=1)}], 8)) == [{0: 1}]
    (wave,) = plan_waves([run(a=2), run(b=12), run(c=2)], 8)
    assert (wave.workers, wave.seconds < 2.4 * HOUR) == ({1: 6, 0: 1, 2: 1}, True)


def test_runs_that_fill_the_cluster_take_a_worker_each():
    (wave,) = plan_waves([run(**{f"run {n}": 1}) for n in range(16)], 8)
    assert ({*wave.workers.values()}, wave.seconds) == ({1}, 2 * HOUR)


def test_no_run_waits_for_a_network_that_another_is_training():
    runs = [run(simnet=4, a=1), run(simnet=4, b=1), run(c=5), run(simnet=4, d=1)]
    assert sizes(plan_waves(runs, 4)) == [{0: 2, 2: 2}, {1: 2, 3: 2}]
    assert sizes(plan_waves(runs, 4, built=["simnet", "a", "b", "d"]))[0][2] == 4


@pytest.mark.ray
def test_a_table_goes_on_after_a_kill_on_groups_of_workers(command, miniatures, tmp_path):
    rows = {str(rate): {"method": "plain", "train.lr": rate} for rate in (0.01, 0.02)}
    recipe = {"title": "t", "paper": "simtrans", "dataset": "cub", "rows": rows, "ours": []}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe))
    settings = {"network.batch_statistics": False, "engine.precision": "float32"}
    settings |= {"train.batch_size": 18, "engine.decoder": "torchvision", "epochs": 3}
    words = ["reproduce", tmp_path / "r.yaml", "--data", miniatures / "features", *SMALL]
    words += ["--backbone=test_resnet", *(f"--set={k}={v}" for k, v in settings.items())]
    assert command(*words, "--out", tmp_path / "1")[0] == 0
    trainings = shutil.ignore_patterns("classifier")  # The rest need not be made again.
    shutil.copytree(tmp_path / "1/store", tmp_path / "2/store", ignore=trainings)
    # Even these tiny runs are then worth spreading.
    code = """
from weakshot.jobs.reproduce import costs, schedule
costs.CORE_RATE, schedule.EFFICIENCY = 1e3, 1.5
from weakshot.__main__ import main
main()"""
    spread = [
        sys.executable,
        "-c",
        code,
        *map(str, words),
        f"--out={tmp_path / '2'}",
        "--workers=2",
    ]
    results = tmp_path / "2/r/results.json"
    with subprocess.Popen(spread, start_new_session=True) as first:
        while first.poll() is None and not (results.exists() and "metrics" in results.read_text()):
            time.sleep(0.1)
        os.kill(first.pid, signal.SIGKILL)
    subprocess.run(spread, check=True)
    assert [r["workers"] for r in json.loads(results.read_text())["runs"].values()] == [2, 2]
    stages = sorted(tmp_path.glob("1/store/classifier/*"))
    assert len(stages) == 2
    for alone in stages:
        shared = tmp_path / "2/store/classifier" / alone.name
        one, two = (load_tensors(folder / WEIGHTS) for folder in (alone, shared))
        assert max((one[name] - two[name]).abs().max() for name in one) < 1e-4
        assert json.loads((shared / "done.json").read_text())["workers"] == 2
