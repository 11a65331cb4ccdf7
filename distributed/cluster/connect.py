"""Joining a Ray cluster, or starting a private one that lives as long as the command.

Anyone who reaches a Ray port can run code, so the embedded cluster listens on loopback only, asks
for a token that exists only in its processes' environment, and contacts nothing outside.
"""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from weakshot.core.errors import UsageError
from weakshot.data_pipes.threads import available_cores
from weakshot.distributed.cluster.capacity import live_nodes, obtain, slots
from weakshot.distributed.runtime.signals import shielded

MAX_THREADS = 16
"""A GPU worker's share of the cores is capped here, to leave some for other jobs."""
ANYWHERE = {"scheduling_strategy": "DEFAULT"}
"""Ray options that escape the caller's placement group.

Without them, whatever a Tune trial starts would have to fit into the trial's own resources.
"""
_OBJECT_STORE_BYTES = 2 << 30  # Images and features go through files, not through Ray.
# The embedded cluster's environment, which keeps it on loopback and off the network.
QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or Ray finds its address by a public DNS server.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_GRAFANA_HOST": "DISABLED",
    "RAY_AUTH_MODE": "token",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # Prestarted workers lack the job's environment, so they would only cost start-up time.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


@dataclass(frozen=True)
class Cluster:
    """What each worker takes of the cluster that this process has joined."""

    threads: int
    """The cores of one worker."""
    gpu: bool
    """Whether each worker takes a GPU."""
    scratch: Path | None
    """A private folder that every process sees. Only the embedded cluster has one."""

    @property
    def resource(self) -> str:
        return "GPU" if self.gpu else "CPU"

    @property
    def bundle(self) -> dict[str, float]:
        """The resources of one worker, as a bundle of a Ray placement group."""
        return {"CPU": self.threads} | ({"GPU": 1} if self.gpu else {})

    def capacity(self) -> int:
        """Return how many workers the live nodes would hold if they were idle."""
        nodes = (node["Resources"] for node in live_nodes())
        return int(sum(min(n.get(k, 0) // v for k, v in self.bundle.items()) for n in nodes))


@contextmanager
def connect(
    workers: int, address: str | None, local_gpus: int, *, gpus: bool = True
) -> Iterator[Cluster]:
    """Use the cluster that this process has joined, or the one at `address`, or a private one.

    Args:
        workers: The number of workers that the cluster's cores are divided among.
        address: A Ray address. If it is None and no cluster is joined, one is started for the
            block.
        local_gpus: This host's usable GPUs, which a private cluster gets.
        gpus: Whether the work wants GPUs. If the cluster has or can get any, each worker takes one.
    """
    if address is None and not ray.is_initialized():
        with _embedded(workers, local_gpus * gpus) as scratch:
            yield _divide(workers, bool(local_gpus * gpus), scratch)
        return
    with joined(address or "auto"):
        yield _divide(workers, obtain(workers, gpus=gpus) == "GPU", None)


@contextmanager
def joined(address: str) -> Iterator[None]:
    """Be connected to the cluster at `address` for the block.

    An existing connection is used as it is, and left open.
    """
    if ray.is_initialized():
        yield
        return
    try:
        try:
            with shielded():
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise UsageError(f"Could not join Ray at --address {address}: {error}") from error
        yield
    finally:
        ray.shutdown()


def beside_us() -> dict[str, Any]:
    """Return Ray options that put a light actor on this process's node.

    There, no node failure can take the actor without taking this process too.
    """
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return {"num_cpus": 0, "label_selector": here, **ANYWHERE}


def _divide(workers: int, gpu: bool, scratch: Path | None) -> Cluster:
    """Decide how many cores each worker gets, such that the workers fit on the nodes."""
    nodes = [node["Resources"] for node in live_nodes()]
    if gpu:
        shares = (node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU"))
        fair = int(min(shares, default=1))
        return Cluster(max(1, min(MAX_THREADS, fair)), True, scratch)
    threads = max(1, slots("CPU") // workers)
    while threads > 1 and sum(node.get("CPU", 0) // threads for node in nodes) < workers:
        threads -= 1
    return Cluster(threads, False, scratch)


@contextmanager
def _embedded(workers: int, gpus: int) -> Iterator[Path]:
    """Run a private one-node cluster for the block, and yield its scratch folder."""
    # Not under TMPDIR, which may be too deep for the 107 bytes of a socket's path.
    parent = os.environ.get("RAY_TMPDIR", "/tmp")
    with tempfile.TemporaryDirectory(prefix="ws", dir=parent, ignore_cleanup_errors=True) as name:
        scratch, home = Path(name), str(Path.home())
        # Only this file, in the daemons' home, stops Ray from probing cloud metadata addresses.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
        private_home = {"HOME": name, "PYTHONUSERBASE": site.getuserbase()}
        with _ray_environment(QUIET | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}):
            try:
                with environment(private_home), shielded():
                    ray.init(
                        "local",
                        num_cpus=max(workers, available_cores()),
                        num_gpus=gpus,
                        object_store_memory=_OBJECT_STORE_BYTES,
                        include_dashboard=False,
                        logging_level=logging.ERROR,
                        log_to_driver=False,
                        runtime_env={"env_vars": {"HOME": home}},
                        _temp_dir=name,
                    )
                yield scratch
            finally:
                _shut_down_embedded()


def _shut_down_embedded() -> None:
    """Its processes ignore SIGTERM and hold nothing of value, so they are killed, to the last."""
    family: list[psutil.Process] = []
    if node := ray._private.worker._global_node:
        for daemon in (process for group in node.all_processes.values() for process in group):
            with suppress(psutil.NoSuchProcess):
                family += psutil.Process(daemon.process.pid).children(recursive=True)
        kill = node.kill_all_processes
        node.kill_all_processes = lambda **how: kill(**how | {"allow_graceful": False})
    ray.shutdown(wait_for_processes=True)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def _ray_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Ray reads these once, perhaps before we were imported, so make it read them again."""

    def reread(routable: bool) -> None:
        ray_constants.ENABLE_RAY_CLUSTER = routable
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()

    before = ray_constants.ENABLE_RAY_CLUSTER
    try:
        with environment(values):
            reread(False)
            yield
    finally:
        reread(before)


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the block, and then restore them."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
