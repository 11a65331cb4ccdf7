"""Real Ray nodes on loopback, each a process of ours. They share the tests' disk and S3 server."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from weakshot.distributed.cluster.connect import QUIET

_START_SECONDS = 180
# Ray's command line either refuses a second node, or swaps loopback for a routable address.
_RAY_ON_LOOPBACK = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda address=None: "127.0.0.1"
main()
"""
_QUICK_TO_NOTICE = {
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "1000",
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def kill_tree(process: psutil.Process) -> None:
    """At one stroke, as a machine dies."""
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(number)
        process.wait()


@dataclass
class LocalCluster:
    home: Path
    python: Sequence[str]
    """The command that the nodes' Python is started by."""
    environment: dict[str, str]
    """What a client needs."""
    port: int = field(default_factory=free_port)
    dashboard_port: int = field(default_factory=free_port)
    nodes: list[psutil.Popen] = field(default_factory=list)
    """The head comes first."""

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.dashboard_port}"

    def add_node(self, cores: int, *options: str) -> None:
        options = options or (f"--address={self.address}",)
        command = [*self.python, "-c", _RAY_ON_LOOPBACK, "start", "--block", *options]
        command += [f"--num-cpus={cores}", "--num-gpus=0", "--node-ip-address=127.0.0.1"]
        command += [
            f"--object-store-memory={200 << 20}",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        folder = Path(tempfile.mkdtemp(prefix="n", dir=self.home))
        command += [f"--dashboard-agent-listen-port={free_port()}", f"--temp-dir={folder}"]
        private = {"HOME": str(self.home), "PYTHONUNBUFFERED": "1"}
        log = folder / "start.log"
        with log.open("wb") as file:
            node = psutil.Popen(
                command,
                env=self.environment | private,
                cwd=self.home,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.nodes.append(node)
        deadline = time.monotonic() + _START_SECONDS
        while "Ray runtime started" not in log.read_text():
            if node.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"A Ray node did not start:\n{log.read_text()}")
            time.sleep(0.2)

    def kill(self, node: psutil.Popen) -> None:
        self.nodes.remove(node)
        kill_tree(node)


@contextmanager
def local_cluster(
    cores: Sequence[int], *, dashboard: bool = False, python: Sequence[str] = (sys.executable,)
) -> Iterator[LocalCluster]:
    """A head without cores, and a node for each of `cores`. It needs its token."""
    with tempfile.TemporaryDirectory(prefix="ws", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        variables = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_TMPDIR": home}
        variables["HF_HOME"] = os.environ.get(
            "HF_HOME", str(Path.home() / ".cache" / "huggingface")
        )
        cluster = LocalCluster(
            Path(home), python, os.environ | QUIET | _QUICK_TO_NOTICE | variables
        )
        head = ["--head", f"--port={cluster.port}", f"--dashboard-port={cluster.dashboard_port}"]
        head += [f"--include-dashboard={dashboard}", f"--ray-client-server-port={free_port()}"]
        try:
            cluster.add_node(0, *head)
            for count in cores:
                cluster.add_node(count)
            yield cluster
        finally:
            for node in cluster.nodes[::-1]:
                cluster.kill(node)
