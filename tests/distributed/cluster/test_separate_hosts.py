"""A head and autoscaled nodes in namespaces of their own, which share nothing but MinIO."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import weakshot
from weakshot.data_pipes.storage.weights import WEIGHTS, load_tensors

pytestmark = pytest.mark.ray


@pytest.fixture
def scenario(tmp_path):
    from weakshot.benchmarks.fixtures.hosts.network import isolating_prefix

    if not all(map(shutil.which, ("minio", "unshare", "nsenter", "ip"))):
        pytest.skip("needs minio, util-linux and iproute2")
    if subprocess.run([*isolating_prefix(), "true"]).returncode:
        pytest.skip("needs the right to make namespaces")

    def run(*arguments):
        script = Path(__file__).with_name("host_scenarios.py")
        command = [*isolating_prefix(), sys.executable, script, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        return json.loads(result.stdout or pytest.fail(result.stderr))

    return run


def test_a_job_grows_a_cluster_outlives_a_node_and_ends_as_in_one_process(scenario, task, tmp_path):
    # A network without ReLUs, whose weights stay close however the batch's sums are rounded.
    config = {"architecture": "test_vit", "model_args": {"depth": 1}}
    (tmp_path / "backbone").mkdir()
    (tmp_path / "backbone" / "config.json").write_text(json.dumps(config))
    settings = {"backbone": str(tmp_path / "backbone"), "network.pretrained": False}
    settings |= {"method": "plain", "finetune": True, "image_size": 32, "epochs": 20}
    settings |= {"train.batch_size": 24, "train.optimizer": "sgd", "report.baselines": False}
    settings |= {"engine.precision": "float32", "engine.checkpoint_seconds": 0}
    settings |= {"duplicates.keep_test_copies": True}  # Or aligning them would take the most time.
    options = [f"--set={name}={value}" for name, value in settings.items()]
    facts = scenario("lose_a_node", task, tmp_path, *options)
    log = facts.pop("log")
    assert facts.pop("counted") == "1 live, 1 lost", log
    assert facts == {"nodes_at_first": 0, "sees_the_laptop": False, "status": 0}, log
    assert "with 1 of 2 workers" in log.partition("was lost")[2]
    assert "lost with its node" in "".join(f.read_text() for f in tmp_path.glob("run/logs/*"))
    settings |= {"web": task / "web", "test": task / "test", "engine.checkpoint_seconds": 60}
    weakshot.run(out=tmp_path / "local", settings=settings, quiet=True)
    there, here = (load_tensors(tmp_path / name / "model" / WEIGHTS) for name in ("run", "local"))
    for tensors in (there, here):  # Its exemplars are in float16, which magnifies any rounding.
        for name in [name for name in tensors if name.startswith("calibration.")]:
            del tensors[name]
    torch.testing.assert_close(there, here, atol=1e-4, rtol=0)
    there, here = (
        json.loads(next(tmp_path.glob(f"{name}/store/classifier/*/done.json")).read_bytes())
        for name in ("run", "local")
    )
    assert there["samples_digest"] == here["samples_digest"]


@pytest.mark.parametrize("version", [1, 2])
def test_gpu_nodes_are_asked_for_though_the_head_has_cores(scenario, monkeypatch, version):
    monkeypatch.setenv("RAY_enable_autoscaler_v2", str(version - 1))
    facts = scenario("ask_for_gpus")
    assert "for packing: CPU 0" in facts["said"]
    assert ("for training: GPU 1" in facts["said"], facts["nodes"]) == (True, 1), facts["said"]


def test_the_slurm_script_starts_two_nodes_on_free_ports(scenario, task):
    script = Path(__file__).parents[3] / "docs" / "deploy" / "weakshot.sbatch"
    facts = scenario("slurm", script, task / "test")
    assert (facts["status"], "20 images" in facts["log"]) == (0, True), facts["log"]
