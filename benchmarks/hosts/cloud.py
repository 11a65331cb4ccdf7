"""A small cloud on separate hosts: MinIO, a Ray head, and nodes that Ray's autoscaler asks for.

The autoscaler is the real one. It reaches us through Ray's node provider for private clusters,
which sends each of its calls as JSON over HTTP.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fsspec
import psutil

from weakshot.benchmarks.hosts.network import LAPTOP, Host, make_bridge
from weakshot.data_pipes.ahead import map_ahead
from weakshot.data_pipes.storage.remote import Remote
from weakshot.distributed.cluster import QUIET

BUCKET = Remote("s3://weakshot")
_PROVIDER = "ray.autoscaler._private.local.coordinator_node_provider.CoordinatorSenderNodeProvider"
_TO_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"}
QUIET_ON_A_NETWORK = {name: value for name, value in QUIET.items() if name not in _TO_LOOPBACK}
# Ray gives a silent node up after about 15 s with these, and 65 s without.
_QUICK_TO_NOTICE = {
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "2000",
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
}


def wait_until(condition: Callable[[], object], what: str, seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds:.0f} s for {what}.")
        time.sleep(0.1)


@contextmanager
def minio(folder: Path, address: str = "127.0.0.1") -> Iterator[None]:
    """While it runs, the environment points s3:// at it, and BUCKET exists."""
    with socket.create_server((address, 0)) as probe:
        port, secret = probe.getsockname()[1], secrets.token_hex(20)
    own = {"MINIO_ROOT_USER": "weakshot", "MINIO_ROOT_PASSWORD": secret, "HOME": str(folder)}
    own |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    client = {
        "AWS_ENDPOINT_URL": f"http://{address}:{port}",
        "AWS_ACCESS_KEY_ID": "weakshot",
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "*",
    }
    command = ["minio", "server", "--quiet", f"--address={address}:{port}", str(folder / "minio")]
    s3 = fsspec.get_filesystem_class("s3")
    with ExitStack() as stack:
        server = subprocess.Popen(command, env=os.environ | own, stdout=subprocess.DEVNULL)
        stack.enter_context(server)
        stack.callback(server.kill)
        stack.enter_context(patch.dict(os.environ, client))
        s3.clear_instance_cache()  # A client keeps the address that it was made with.
        stack.callback(s3.clear_instance_cache)
        wait_until(lambda: _listens(address, port), "MinIO")
        s3().mkdir(BUCKET.url)
        yield


def upload(folder: Path, target: Remote) -> None:
    files = filter(Path.is_file, folder.rglob("*"))
    sent = map_ahead(
        lambda file: (target / str(file.relative_to(folder))).upload(file),
        files,
        threads=8,
        depth=64,
    )
    list(sent)


@dataclass
class _Machine:
    tags: dict[str, str]
    host: Host
    ray: subprocess.Popen | None = None


@dataclass
class Cloud:
    folder: Path
    resources: Mapping[str, int]
    """Of each node."""
    environment: dict[str, str]
    """Of Ray on every host."""
    in_stock: threading.Event = field(default_factory=threading.Event)
    """While it is clear, the nodes that the autoscaler asks for do not boot."""
    round_trip_ms: int = 0
    _machines: dict[str, _Machine] = field(default_factory=dict)
    _numbers: Iterator[int] = field(default_factory=lambda: count(2))

    @property
    def head(self) -> Host:
        return self._machines["host2"].host

    @property
    def nodes(self) -> list[Host]:
        return [own.host for own in [*self._machines.values()][1:] if own.ray]

    @property
    def url(self) -> str:
        return f"http://{self.head.address}:8265"

    def submit(self, log: Path, *arguments: object) -> psutil.Popen:
        """Start `weakshot submit` here, on the laptop."""
        command = [sys.executable, "-m", "weakshot", "submit", f"--address={self.url}"]
        with log.open("ab") as file:
            return psutil.Popen(
                [*command, *map(str, arguments)], env=self.environment, stdout=file, stderr=file
            )

    def lose(self, host: Host) -> None:
        self.terminate_node(host.name)

    def start_head(self, cores: int, most_nodes: int, provider_port: int) -> None:
        kinds = {"head": ({"CPU": cores}, 0), "worker": (self.resources, most_nodes)}
        config = {
            "cluster_name": "hosts",
            "max_workers": most_nodes,
            "idle_timeout_minutes": 60,
            "auth": {},
            "provider": {
                "type": "external",
                "module": _PROVIDER,
                "coordinator_address": f"{LAPTOP}:{provider_port}",
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
                "foreground_node_launch": True,
                "worker_liveness_check": False,
            },
            "head_node_type": "head",
            "available_node_types": {
                name: {"resources": own, "min_workers": 0, "max_workers": most, "node_config": {}}
                for name, (own, most) in kinds.items()
            },
        }
        for name in ("initialization", "setup", "head_setup", "worker_setup"):
            config[f"{name}_commands"] = []
        config |= {"head_start_ray_commands": [], "worker_start_ray_commands": []}
        config |= {"file_mounts": {}, "cluster_synced_files": []}
        tags = {"ray-node-type": "head", "ray-user-node-type": "head", "ray-cluster-name": "hosts"}
        head = self._add(tags | {"ray-node-status": "up-to-date"})
        (head.host.disk / "cluster.yaml").write_text(json.dumps(config))
        options = ["--head", "--dashboard-host=0.0.0.0", "--autoscaling-config=/tmp/cluster.yaml"]
        self._boot(head, {"CPU": cores}, *options)
        log = head.host.disk / "start.log"
        wait_until(lambda: "Ray runtime started" in log.read_text(), f"the head. See {log}")

    # The node provider's calls, which Ray names.

    def create_node(self, config: object, tags: dict[str, str], wanted: int) -> None:
        def boot(machine: _Machine) -> None:
            self.in_stock.wait()
            if self.round_trip_ms:
                machine.host.delay(self.round_trip_ms)
            self._boot(machine, self.resources, f"--address={self.head.address}:6379")

        for _ in range(wanted):
            threading.Thread(target=boot, args=[self._add(dict(tags))], daemon=True).start()

    def non_terminated_nodes(self, tags: dict[str, str]) -> list[str]:
        for name, own in [*self._machines.items()]:
            if own.ray and own.ray.poll() is not None:  # As a pod ends with its process.
                self.terminate_node(name)
        return [name for name, own in [*self._machines.items()] if tags.items() <= own.tags.items()]

    def is_running(self, name: str) -> bool:
        return name in self._machines

    def is_terminated(self, name: str) -> bool:
        return name not in self._machines

    def node_tags(self, name: str) -> dict[str, str]:
        return self._machines[name].tags if name in self._machines else {}

    def set_node_tags(self, name: str, tags: dict[str, str]) -> None:
        self.node_tags(name).update(tags)

    def internal_ip(self, name: str) -> str | None:
        return self._machines[name].host.address if name in self._machines else None

    def terminate_node(self, name: str) -> None:
        if machine := self._machines.pop(name, None):
            machine.host.power_off()

    def terminate_nodes(self, names: list[str]) -> None:
        for name in names:
            self.terminate_node(name)

    def _add(self, tags: dict[str, str]) -> _Machine:
        host = Host(next(self._numbers), self.folder)
        # Only this file stops Ray from probing cloud metadata addresses.
        (host.disk / "home" / "ray_bootstrap_config.yaml").write_text("{}\n")
        self._machines[host.name] = _Machine(tags, host)
        return self._machines[host.name]

    def _boot(self, machine: _Machine, resources: Mapping[str, int], *options: str) -> None:
        host, kind = machine.host, machine.tags["ray-user-node-type"]
        command = [str(Path(sys.executable).with_name("ray")), "start", "--block", *options]
        command += [f"--num-cpus={resources['CPU']}", f"--num-gpus={resources.get('GPU', 0)}"]
        command += [f"--node-ip-address={host.address}", f"--object-store-memory={100 << 20}"]
        own = {"RAY_CLOUD_INSTANCE_ID": host.name, "RAY_NODE_TYPE_NAME": kind}
        if kind == "head":  # The machine's cache of models stands in for the internet.
            own["HF_HOME"] = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        with (host.disk / "start.log").open("wb") as log:
            machine.ray = host.start(*command, env=self.environment | own, log=log)


@contextmanager
def cloud(
    resources: Mapping[str, int], *, nodes: int = 2, head_cores: int = 0, round_trip_ms: int = 0
) -> Iterator[Cloud]:
    """It starts with no node, and may grow to `nodes`. Call `network.isolate` first."""
    make_bridge()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="weakshot-hosts-")))
        stack.enter_context(minio(folder, LAPTOP))
        environment = QUIET_ON_A_NETWORK | _QUICK_TO_NOTICE | {"RAY_enable_autoscaler_v2": "1"}
        environment |= os.environ
        environment |= {"RAY_AUTH_TOKEN": secrets.token_hex(32), "PYTHONUNBUFFERED": "1"}
        environment |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        environment |= {"HF_HUB_OFFLINE": "1", "WEAKSHOT_CACHE_DIR": ""}
        own = Cloud(folder, resources, environment, round_trip_ms=round_trip_ms)
        own.in_stock.set()
        stack.callback(lambda: own.terminate_nodes(own.non_terminated_nodes({})))
        provider = stack.enter_context(ThreadingHTTPServer((LAPTOP, 0), _handler(own)))
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        stack.callback(provider.shutdown)
        own.start_head(head_cores, nodes, provider.server_port)
        yield own


def _handler(own: Cloud) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            answer = json.dumps(getattr(own, call["type"])(*call["args"])).encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answer)

        def log_message(self, *_: Any) -> None:
            """The autoscaler calls several times a second."""

    return Handler


def _listens(address: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0
