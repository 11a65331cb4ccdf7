import ipaddress
import json
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from types import SimpleNamespace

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
        *("--backbone", "test_resnet", "--image-size", "32", "--finetune", "--epochs", "500"),
        *("--set", "network.pretrained=false", "--set", "engine.checkpoint_seconds=3600"),
    ]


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
print("left:", [p for p in psutil.Process().children(True) if p.status() != "zombie"])
sys.exit(run.returncode)
"""


def signalled(task, number, begun):
    """The signal goes to the whole process group, once a file has appeared."""
    return [sys.executable, "-c", SIGNAL_A_RUN, number, begun, *run_options(task, "run")]


def test_the_embedded_cluster_is_private_and_quiet_and_checkpoints_on_sigterm(
    isolated, task, tmp_path
):
    watcher = [sys.executable, Path(__file__).with_name("watch_namespace.py")]
    command = [*signalled(task, "SIGTERM", "tensorboard/running/train*/*"), "--method=plain"]
    result = subprocess.run(
        [*isolated, *watcher, *command], capture_output=True, text=True, cwd=tmp_path
    )
    facts = json.loads(result.stdout or pytest.fail(result.stderr))
    assert (facts["status"], facts["workers"], facts["left"]) == (143, 2, []), result.stderr
    assert len([*tmp_path.glob("run/store/classifier/*/checkpoint-*")]) == 1
    addresses = [ipaddress.ip_address(text.removeprefix("::ffff:")) for text in facts["listening"]]
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses
    assert facts["answers"] == {"False": "UNAUTHENTICATED", "True": "OK"}
    assert (facts["control"], facts["unroutable"], facts["datagrams"]) == (1, 0, 0)


def test_ctrl_c_leaves_no_process_and_no_lock(isolated, task, tmp_path):
    command = [*isolated, *signalled(task, "SIGINT", "store/features/*/done.json")]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (130, "left: []\n"), result.stderr
    assert "Traceback" not in result.stderr
    assert not [*tmp_path.glob("run/store/locks/*"), *tmp_path.glob("run/.weakshot-lock")]


@pytest.mark.parametrize("launch_in", [1, 5, None])
def test_a_launch_counts_in_whichever_report_shows_it(monkeypatch, launch_in):
    pytest.importorskip("ray")
    from weakshot.distributed.cluster import capacity

    reports = (capacity._Report(number, False, number == launch_in) for number in count())
    fakes = {
        "slots": lambda kind: 0,
        "_lost_slots": lambda kind: 0,
        "is_autoscaler_v2": lambda **_: False,
        "GcsClient": lambda address: None,
        "ray": SimpleNamespace(get_runtime_context=lambda: SimpleNamespace(gcs_address="")),
        "time": SimpleNamespace(monotonic=count().__next__),
        "_demand": lambda *_: nullcontext(SimpleNamespace(wait=lambda seconds: False)),
        "_report_v1": lambda *_: next(reports),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(capacity, name, fake)
    assert capacity._can_have(1, "GPU") == (launch_in is not None)
