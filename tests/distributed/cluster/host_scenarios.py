"""What test_separate_hosts.py runs in a network of its own. Each prints its facts as JSON."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from weakshot.benchmarks.fixtures.hosts.cloud import (
    BUCKET,
    QUIET_ON_A_NETWORK,
    cloud,
    upload,
    wait_until,
)
from weakshot.benchmarks.fixtures.hosts.network import Host, make_bridge

TAKE_RAYS_USUAL_PORTS = """
import signal, socket
held = [socket.create_server(("", port)) for port in (6379, 8265, 52365, *range(10000, 10500))]
signal.pause()
"""
COUNT_CORES = """
import ray
from weakshot.distributed.cluster.capacity import _lost_slots, slots
ray.init("auto")
print(slots("CPU"), "live,", _lost_slots("CPU"), "lost")
"""
ASK_FOR_GPUS = """
import ray
from weakshot.distributed.cluster.capacity import obtain, slots
ray.init("auto")
print("for packing:", obtain(1, gpus=False), slots("GPU"))
print("for training:", obtain(1, gpus=True), slots("GPU"))
"""


def on_head(hosts, code):
    started = hosts.head.start(
        sys.executable, "-P", "-c", code, env=hosts.environment, log=subprocess.PIPE
    )
    return b"".join(reversed(started.communicate())).decode()


def lose_a_node(task, folder, *options):
    """A job from zero nodes, one of which is lost for good after the first checkpoint."""
    out, log = BUCKET / "run", Path(folder, "submit.log")
    with cloud({"CPU": 1}) as hosts:
        upload(Path(task, "web"), BUCKET / "web")
        facts = {"nodes_at_first": len(hosts.nodes)}
        sources = ["--web", BUCKET / "web", "--test", Path(task, "test"), "--out", out]
        job = hosts.submit(log, "--", "run", *sources, "--workers=2", *options)

        def both_have_trained():
            stages = (out / "store" / "classifier").glob("*")
            ranks = [node.processes("ray::RayTrainWorker") for node in hosts.nodes]
            return job.poll() is not None or (
                len(ranks) == 2
                and all(ranks)
                and any(stage.glob("checkpoint-*") for stage in stages)
            )

        wait_until(both_have_trained, "a checkpoint")
        hosts.in_stock.clear()
        for node in hosts.nodes:
            facts["sees_the_laptop"] = node.start("test", "-e", task).wait() == 0
            if not node.processes("weakshot submitted"):
                hosts.lose(node)
        facts |= {"status": job.wait(), "log": log.read_text()}
        facts["counted"] = on_head(hosts, COUNT_CORES).splitlines()[-1]
        for name in out.descendants():
            Path(folder, "run", name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, "run", name).write_bytes((out / name).read_bytes())
    return facts


def ask_for_gpus():
    """On a head that has a core, beside GPU nodes that are scaled to zero."""
    with cloud({"CPU": 1, "GPU": 1}, head_cores=1) as hosts:
        return {"said": on_head(hosts, ASK_FOR_GPUS), "nodes": len(hosts.nodes)}


def slurm(script, task):
    """The batch script on two nodes, which an `srun` of ours starts on one host that has others."""
    make_bridge()
    host = Host(2, Path.cwd())
    shutil.copy(script, host.disk / "job")
    shutil.copytree(task, host.disk / "web")
    (host.disk / "home" / "ray_bootstrap_config.yaml").write_text("{}")
    (host.disk / "srun").write_text('#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done; exec "$@"')
    (host.disk / "srun").chmod(0o755)
    env = {"PATH": f"/tmp:{Path(sys.executable).parent}:{os.environ['PATH']}", "SLURM_JOB_ID": "44"}
    env |= {"SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_PER_TASK": "1", "SLURM_GPUS_ON_NODE": "0"}
    host.start(sys.executable, "-c", TAKE_RAYS_USUAL_PORTS)
    command = ["bash", "/tmp/job", "pack", "/tmp/web", "--out=/tmp/shards", "--workers=2"]
    with Path("slurm.log").open("w+") as log:
        status = host.start(*command, env=env | QUIET_ON_A_NETWORK, log=log).wait()
    return {"status": status, "log": Path("slurm.log").read_text()}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
