import ipaddress
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = [
    pytest.mark.ray,
    pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs or none"),
]


@pytest.fixture
def isolated():
    """A command prefix for new network and process namespaces."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    prefix = ["unshare", *as_root, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if (
        not (shutil.which("unshare") and shutil.which("ip"))
        or subprocess.run([*prefix, "true"]).returncode
    ):
        pytest.skip("needs unshare, iproute2 and the right to make namespaces")
    return prefix


def run_options(task, out):
    return [
        *("run", "--web", task / "web", "--test", task / "test", "--out", out, "--workers", "2"),
        *("--backbone", "test_resnet", "--image-size", "32", "--finetune", "--epochs", "2"),
        *("--set", "network.pretrained=false"),
    ]


def test_the_embedded_cluster_is_private_quiet_and_ends_with_the_command(isolated, task, tmp_path):
    watcher = [sys.executable, Path(__file__).with_name("watch_namespace.py")]
    command = [sys.executable, "-m", "weakshot", *run_options(task, tmp_path / "run")]
    result = subprocess.run(
        [*isolated, *watcher, *command], capture_output=True, text=True, cwd=tmp_path
    )
    facts = json.loads(result.stdout or pytest.fail(result.stderr))
    assert (facts["status"], facts["workers"], facts["left"]) == (0, 2, []), result.stderr
    addresses = [ipaddress.ip_address(text.removeprefix("::ffff:")) for text in facts["listening"]]
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses
    assert facts["answers"] == {"False": "UNAUTHENTICATED", "True": "OK"}
    assert (facts["control"], facts["unroutable"], facts["datagrams"]) == (1, 0, 0)


JOIN_A_CLUSTER = """
import subprocess, sys, time
import ray
from weakshot.distributed.cluster import connect

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
with connect(2, None, 0, print):
    address = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-m", "weakshot", *sys.argv[1:], "--address", address]
    for more in (["--workers", "9999", "--no-finetune"], []):
        print(subprocess.run(command + more, stdout=sys.stderr).returncode)
    deadline = time.monotonic() + 30
    while ray.available_resources().get("CPU") != ray.cluster_resources()["CPU"]:
        assert time.monotonic() < deadline, "the run kept its workers"
        time.sleep(0.2)
"""


def test_a_run_joins_a_cluster_by_address_and_gives_its_workers_back(isolated, task, tmp_path):
    command = [
        *isolated,
        sys.executable,
        "-c",
        JOIN_A_CLUSTER,
        *run_options(task, tmp_path / "run"),
    ]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stdout.split()) == (0, ["2", "0"]), result.stderr
    assert "--workers 9999 needs as many" in result.stderr
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["images"] == 20


SIGNAL_A_RUN = """
import os, pathlib, signal, subprocess, sys, time
import psutil

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
number, begun, *command = sys.argv[1:]
run = subprocess.Popen([sys.executable, "-m", "weakshot", *command], start_new_session=True)
while run.poll() is None and not [*pathlib.Path("run").glob(begun)]:
    time.sleep(0.05)
os.killpg(run.pid, getattr(signal, number))
run.wait()
time.sleep(0.5)
print(run.returncode, [p for p in psutil.Process().children(True) if p.status() != "zombie"])
"""


@pytest.mark.parametrize(
    ("number", "begun", "status", "checkpoints"),
    [("SIGTERM", "tensorboard/train*/*", 143, 1), ("SIGINT", "store/features/*/done.json", 130, 0)],
)
def test_a_signal_to_the_whole_group_leaves_no_process_and_sigterm_a_checkpoint(
    isolated, task, tmp_path, number, begun, status, checkpoints
):
    options = [*run_options(task, "run"), "--epochs=500", "--set=engine.checkpoint_seconds=3600"]
    options += ["--method=plain"] * checkpoints
    command = [*isolated, sys.executable, "-c", SIGNAL_A_RUN, number, begun, *options]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (result.stdout, "Traceback" in result.stderr) == (f"{status} []\n", False), result.stderr
    assert len([*tmp_path.glob("run/store/classifier/*/checkpoint-*")]) == checkpoints
    assert not [*tmp_path.glob("run/store/locks/*"), *tmp_path.glob("run/.weakshot-lock")]
