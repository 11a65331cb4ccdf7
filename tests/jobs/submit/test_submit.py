"""A head and a worker node without weakshot, which see S3 but not the client's folder."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

from weakshot.data_pipes.storage.files import read_table
from weakshot.data_pipes.storage.weights import WEIGHTS, load_tensors

pytestmark = pytest.mark.ray


def bare_python(folder):
    """Our libraries, without the hook of the editable install."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin" / "python"


@pytest.fixture(scope="module")
def world(tmp_path_factory, _s3_server):
    from local_cluster import local_cluster

    unshare = ["unshare", *(["--map-root-user"] * (os.geteuid() != 0))]
    # Each node has its own processes too, or Ray would take one for the other.
    unshare += ["--pid", "--fork", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs unshare and the right to make namespaces")
    laptop, image = tmp_path_factory.mktemp("laptop"), tmp_path_factory.mktemp("image")
    python = bare_python(image)
    assert subprocess.run(
        [python, "-c", "import weakshot"], cwd=image, stderr=subprocess.DEVNULL
    ).returncode
    hide = 'mount -t tmpfs none "$1" && PATH="$2:$PATH" && shift 2 && exec "$@"'
    prefix = [*unshare, "sh", "-c", hide, "sh", *map(str, (laptop, python.parent, python))]
    with local_cluster([2], dashboard=True, python=prefix) as cluster:
        yield SimpleNamespace(cluster=cluster, laptop=laptop, image=image)


@pytest.fixture
def submit(world, command, monkeypatch):
    token = world.cluster.environment["RAY_AUTH_TOKEN"]
    monkeypatch.setenv("RAY_AUTH_TOKEN", token)
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:9")  # It must not overrule --address.
    monkeypatch.chdir(world.laptop)

    def submit(*arguments):
        result = command("submit", "--address", world.cluster.url, *arguments)
        assert token not in result[1] + result[2]
        return result

    return submit


def test_a_job_gives_the_local_runs_result(world, submit, s3, task, small, write_classes, tmp_path):
    import weakshot

    write_classes(world.laptop / "my shots", range(4), 2, seed=5)
    for role in ("web", "test"):
        for file in (task / role).glob("*/*"):
            (s3.bucket / str(file.relative_to(task))).upload(file)
    settings = small | {"clean": "my shots", "epochs": 20, "method": "similarity"}
    settings |= {role: str(s3.bucket / role) for role in ("web", "test")}
    (world.laptop / "run.yaml").write_text(yaml.safe_dump(settings | {"train.optimizer": "sgd"}))
    out = s3.bucket / "run"
    job = ("--", "run", "--config", "run.yaml", "--out", out, "--workers")
    status, plan, said = submit("--dry-run", "--env", "KEY=secret", *job, 3)
    assert (status, "Submitted" in said, out.exists()) == (0, False, False), said
    for line in ("  train.optimizer: sgd", "To ship: 8 input files", "Variables: KEY\n"):
        assert line in plan
    assert "Nodes up: 2, with 2 CPUs\nWorkers: 3. The rest would have to come" in plan
    status, log, said = submit(*job, 2)
    assert (status, "Test top-1" in log, "Shipping" in said) == (0, True, True), log + said
    assert "on 2 Ray workers" in log
    local = weakshot.run(config="run.yaml", out=tmp_path, quiet=True)
    there, here = (
        read_table(folder / "scores.parquet").sort_by("id") for folder in (out, tmp_path)
    )
    assert there["score"].to_numpy() == pytest.approx(here["score"].to_numpy(), abs=1e-3)
    there, here = (load_tensors(folder / "model" / WEIGHTS) for folder in (out, tmp_path))
    for tensors in (there, here):  # Its exemplars are in float16, which magnifies any rounding.
        for name in [name for name in tensors if name.startswith("calibration.")]:
            del tensors[name]
    torch.testing.assert_close(there, here, atol=1e-5, rtol=1e-3)
    assert json.loads((out / "metrics.json").read_bytes())["top1"] == local.metrics["top1"]
    logs = b"".join(f.read_bytes() for f in world.cluster.home.glob("*/session_l*/logs/*.*"))
    assert logs
    assert world.cluster.environment["RAY_AUTH_TOKEN"].encode() not in logs


def test_the_guide_to_clusters(world, submit, s3, birds, follow, tmp_path):
    """Its job is too short to show more than that the commands work, so it takes one worker."""
    page = (Path(__file__).parents[3] / "docs/guides/cluster.md").read_text()
    tiny = f"--epochs 5 --backbone {tmp_path}"  # The cluster does not share our default backbone.
    tiny += " --set report.estimate=false --set report.baselines=false"
    (tmp_path / "guide.md").write_text(page.replace("--epochs 5", tiny))
    follow(tmp_path / "guide.md", RAY=world.cluster.url, BUCKET=s3.bucket, WORKERS=1)
    log = (s3.bucket / "runs/first/log.txt").read_bytes().decode()
    assert re.search(r"DEBUG \[rank 0\] Training from step 0", log), log
    assert re.search(r"INFO \[driver\] train classifier: ", log)


def test_a_benchmark_runs_on_a_worker_and_leaves_its_file_in_storage(world, submit, s3):
    options = ["--quick", "--rounds=1", "--json", s3.bucket / "loader.json"]
    status, log, said = submit("--", "bench", "loader", *options)
    assert (status, "decoding alone" in log) == (0, True), log + said
    assert len(json.loads((s3.bucket / "loader.json").read_bytes())["cases"]) == 2


def test_what_cannot_work_is_refused_before_a_job_starts(world, submit, s3, monkeypatch):
    with (world.laptop / "big.npz").open("wb") as file:
        file.truncate(65 << 20)
    for options, message in (
        ([], "do not see .*big.npz, and at most 64 MiB"),
        (["--workers", 3], "needs as many CPUs. The cluster has 2, and cannot grow"),
        (["--set", "train.lr=fast"], "train.lr"),
    ):
        status, _, said = submit("--", "run", "--web=big.npz", "--out", s3.bucket / "r", *options)
        assert (status, "Submitted" in said) == (2, False)
        assert re.search(message, said), said
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    assert "wants its token" in submit("--status", "any")[2]


def test_a_job_is_left_running_then_asked_about_and_gives_its_status(world, submit, s3):
    storage = ["--storage", s3.bucket, "--storage", "s3://absent/runs"]
    status, job, said = submit("--no-wait", "--", "doctor", *storage)
    assert (status, "lacks" in said) == (0, False), said
    assert submit("--status", job.strip())[1].strip() in ("PENDING", "RUNNING")
    status, log, said = submit("--logs", job.strip())
    assert (status, log.count("read and write"), log.count("FAIL storage")) == (1, 2, 2), log + said
    assert submit("--status", job.strip())[1] == "FAILED (exit status 1)\n"
    assert "no log" not in said
    for file in world.cluster.home.glob(f"*/session_2*/logs/job-driver-{job.strip()}.log"):
        file.unlink()
    status, log, said = submit("--logs", job.strip())
    assert (status, log, f"job-driver-{job.strip()}.log" in said) == (1, "", True), said
    assert "has no job" in submit("--status", "absent")[2]


def test_a_stopped_job_leaves_a_checkpoint_and_ran_off_the_head(
    world, submit, task, small, tmp_path
):
    settings = small | {"method": "plain", "epochs": 10**6, "engine.checkpoint_seconds": 3600}
    options = [f"--set={name}={value}" for name, value in settings.items()]
    status, job, said = submit(
        "--no-wait", "--", "run", "--web", task / "web", "--out", tmp_path, *options
    )
    assert (status, "Shipping" in said) == (0, False), said
    while not [*tmp_path.glob("tensorboard/running/train*/*")]:
        assert submit("--status", job.strip())[1].strip() in ("PENDING", "RUNNING")
        time.sleep(0.5)
    family = world.cluster.nodes[1].children(recursive=True)
    assert any("submitted" in (process.as_dict(["cmdline"])["cmdline"] or ()) for process in family)
    assert submit("--stop", job.strip())[1] == "STOPPED\n"
    assert len([*tmp_path.glob("store/classifier/*/checkpoint-*")]) == 1


def test_only_what_an_image_lacks_is_installed():
    from importlib import metadata

    from weakshot import UsageError
    from weakshot.jobs.submit.requirements import lacking

    have = {dist.name: dist.version for dist in metadata.distributions()}
    node = {"address": "n", "python": "3.11.7", "packages": have}
    older = {name: version for name, version in have.items() if name != "pandas"} | {"timm": "0.9"}
    found = lacking([node, node | {"packages": older}], ["numpy", "pebble"])
    assert sorted(re.match(r"\w+", text)[0] for text in found) == ["pandas", "pebble", "timm"]
    with pytest.raises(UsageError, match=r"has Ray 2\.40"):
        lacking([node | {"packages": have | {"ray": "2.40"}}], [])


def test_a_table_is_shipped_with_the_images_that_it_lists(task, tmp_path):
    from weakshot.data_pipes.sources.kinds import open_source
    from weakshot.data_pipes.sources.spec import parse_spec
    from weakshot.jobs.submit.shipping import SHIPPED, InputBundle, unpack

    shutil.copytree(task / "test", tmp_path / "photos")
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists" / "a.csv").write_text("path,kind\n../photos/kind0/right1.jpg,cat\n")
    bundle = InputBundle()
    there = bundle.add(parse_spec(f"{tmp_path}/lists/a.csv#label=kind"), is_source=True)
    bundle.write(tmp_path / "inputs.tar")
    unpack(tmp_path / "inputs.tar", tmp_path / "inputs")
    listing = open_source([parse_spec(there.replace(SHIPPED, str(tmp_path / "inputs")))])
    assert (listing.counts, len([*tmp_path.glob("inputs/**/*.jpg")])) == ({"cat": 1}, 1)


def test_a_job_whose_node_is_silent_is_found_lost_though_its_log_never_comes(monkeypatch):
    from weakshot.distributed.cluster import ray_jobs

    asked_for_the_log = threading.Event()

    class Dashboard(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path.endswith("/logs"):
                asked_for_the_log.set()
                self.rfile.read(1)  # Until the client hangs up.
                return
            answer = {"ray_version": "2.61.0", "type": "SUBMISSION", "entrypoint": ""}
            answer |= {"status": "FAILED" if asked_for_the_log.is_set() else "RUNNING"}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps(answer | {"error_type": "JOB_SUPERVISOR_ACTOR_DIED"}).encode()
            )

    monkeypatch.setenv("RAY_AUTH_TOKEN", "any")
    monkeypatch.setattr(ray_jobs, "ANSWER_SECONDS", 0.2)
    with ThreadingHTTPServer(("127.0.0.1", 0), Dashboard) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        state = ray_jobs.RayJobs(f"http://127.0.0.1:{server.server_port}").follow("job", print)
        server.shutdown()
    assert (state.name, state.lost) == ("FAILED", True)
