"""What a Ray cluster has, and whether it can grow.

It imports no third-party package but Ray, so that `probe` can use it on a bare head node.
"""

import json
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import ray
from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
from ray.core.generated.common_pb2 import NodeDeathInfo  # type: ignore[attr-defined]
from ray.util.placement_group import PlacementGroup

from weakshot.core.errors import UsageError
from weakshot.distributed.runtime import signals

logger = logging.getLogger(__name__)


VERDICT_SECONDS = 30
"""How long to wait for an autoscaler's answer. It looks at the demands every 5 seconds."""
_REPORTS = 2
"""The reports to let pass before trusting one, as the first may predate our demand."""
_SILENCE_SECONDS = 15
"""Version 1 refuses only by launching nothing, and a launch may take several reports to show."""
SHORTAGE_SECONDS = 1800
"""How long to wait for missing nodes.

A cloud starts a GPU node, and pulls its image, in a quarter of an hour at most.
"""
CHECKED_RESOURCE = "WEAKSHOT_WORKER_RESOURCE"
"""The variable in which `submit`, having checked the cluster, names each worker's resource.

Its job is then never refused for the cluster's size, so that it resumes on the nodes that are left
after a loss.
"""
_FAILURES = (NodeDeathInfo.UNEXPECTED_TERMINATION, NodeDeathInfo.AUTOSCALER_DRAIN_PREEMPTED)
_UNMANAGED_TYPE = re.compile("node_[0-9a-f]+")
_HEAD = "node:__internal_head__"


def live_nodes() -> list[dict[str, Any]]:
    """Return the `ray.nodes()` that are alive and not draining, with the head first."""
    leaving = draining_nodes()
    nodes = (node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in leaving)
    return sorted(nodes, key=is_head, reverse=True)


def draining_nodes() -> set[str]:
    """Return the ids of the nodes that got SIGTERM or a notice of preemption."""
    return set(ray._private.state.state.get_draining_nodes())


def is_head(node: dict[str, Any]) -> bool:
    return _HEAD in node["Resources"]


def slots(kind: str) -> int:
    """Return the live nodes' total of the resource `kind`, "CPU" or "GPU", busy or not."""
    return sum(int(node["Resources"].get(kind, 0)) for node in live_nodes())


def default_workers() -> int:
    """Return one worker for each of the cluster's GPUs, and at least one."""
    return max(1, slots("GPU"))


def obtain(workers: int, *, gpus: bool, nodes: int = 1) -> str:
    """Decide whether workers take GPUs or CPUs, and wait for nodes that have that resource.

    Args:
        workers: The number of workers that the cluster must have or be able to grow to.
        gpus: Whether the work would use GPUs.
        nodes: Stop waiting once this many nodes have the resource, even if not all workers fit.

    Returns:
        "GPU" or "CPU".

    Raises:
        UsageError: If the cluster is too small and cannot grow.
        TimeoutError: If the nodes do not come within SHORTAGE_SECONDS.
    """
    kind = os.environ.get(CHECKED_RESOURCE) or _choose(workers, gpus)

    def is_up() -> bool:
        count = sum(kind in node["Resources"] for node in live_nodes())
        return count >= nodes or slots(kind) + _lost_slots(kind) * bool(count) >= workers

    if not is_up():
        logger.warning(f"Waiting for the cluster to start nodes with {kind}s.")
        with _demand(kind, workers):
            shortage = Shortage()
            while not is_up():
                shortage.check(f"nodes with {kind}s")
                time.sleep(0.5)
    return kind


class Shortage:
    """A wait for nodes that do not exist. Unlike a wait for other jobs to end, it has a limit."""

    def __init__(self) -> None:
        self._since = time.monotonic()

    def check(self, lacking: str) -> None:
        """Call this on each poll.

        It raises on a signal, or once the limit has passed. `lacking` says what is awaited, for the
        `TimeoutError`'s message.
        """
        signals.check()
        if time.monotonic() - self._since > SHORTAGE_SECONDS:
            minutes = SHORTAGE_SECONDS // 60
            raise TimeoutError(f"The cluster has been without {lacking} for {minutes} minutes")


def _lost_slots(kind: str) -> int:
    """Count the resource on nodes that failed and have not come back.

    It counts towards the cluster's size, so that a command which lost those nodes can resume.
    """
    back = {node["NodeManagerAddress"] for node in live_nodes()}
    # ray.nodes() leaves out what a dead node had.
    nodes = GcsClient(ray.get_runtime_context().gcs_address).get_all_node_info().values()
    lost = {
        node.node_manager_address: int(node.resources_total.get(kind, 0))
        for node in nodes
        if node.death_info.reason in _FAILURES and node.node_manager_address not in back
    }
    return sum(lost.values())


def _choose(workers: int, gpus: bool) -> str:
    """Choose "GPU" or "CPU" for the workers, or raise `UsageError` if there are too few.

    GPU nodes may be scaled to zero, so only the autoscaler knows whether there are any.
    """
    if gpus and _can_have(workers, "GPU"):
        return "GPU"
    kind = "GPU" if gpus and workers > 1 and _can_have(1, "GPU") else "CPU"
    if kind == "GPU" or not _can_have(workers, kind):
        raise UsageError(
            f"--workers {workers} needs as many {kind}s. The cluster has {slots(kind)}, and "
            "cannot grow to that. Use fewer workers, or add nodes."
        )
    return kind


def _can_have(count: int, kind: str) -> bool:
    """Whether the cluster has `count` of a resource, or its autoscaler would add them."""
    if count <= slots(kind) + _lost_slots(kind):
        return True
    read = _report_v2 if is_autoscaler_v2(fetch_from_server=True) else _report_v1
    client, stamps = GcsClient(ray.get_runtime_context().gcs_address), set()
    with _demand(kind, count) as demand:
        began, agreed = time.monotonic(), False
        while (waited := time.monotonic() - began) < VERDICT_SECONDS:
            signals.check()
            report = read(client, demand, kind)
            stamps.add(report.stamp)
            agreed |= report.agrees  # A launch may show in one report alone.
            is_answered = len(stamps) > _REPORTS and (agreed or waited > _SILENCE_SECONDS)
            if report.refuses or is_answered:
                return count <= slots(kind) or (agreed and not report.refuses)
            if demand.wait(0.25):
                return True
    logger.warning(
        f"The cluster's autoscaler did not say in {VERDICT_SECONDS} s whether it can add {kind}s."
    )
    return False


class _Report(NamedTuple):
    """What an autoscaler last said."""

    stamp: object
    """Differs from one report to the next."""
    refuses: bool
    agrees: bool
    """To be trusted only once it has had time to see the demand."""


def _report_v2(client: GcsClient, demand: PlacementGroup, kind: str) -> _Report:
    status = GetClusterStatusReply.FromString(client.get_cluster_status())
    state = status.autoscaling_state
    # A cluster that was started by hand has an autoscaler too, which launches nothing.
    by_hand = not any(node.instance_id for node in status.cluster_resource_state.node_states)
    refused = (demand.id.hex() in gang.details for gang in state.infeasible_gang_resource_requests)
    return _Report(state.autoscaler_state_version, by_hand or any(refused), True)


def _report_v1(client: GcsClient, demand: PlacementGroup, kind: str) -> _Report:
    """This version does not list what it refuses, only what it launches."""
    status = json.loads(client.internal_kv_get(DEBUG_AUTOSCALING_STATUS.encode(), None) or "{}")
    report = status.get("autoscaler_report", {})
    types = [*report.get("active_nodes", ())]
    by_hand = not status or (bool(types) and all(map(_UNMANAGED_TYPE.fullmatch, types)))
    launches = bool(report.get("pending_resources", {}).get(kind))
    return _Report(status.get("time"), by_hand, launches)


@contextmanager
def _demand(kind: str, count: int) -> Iterator[PlacementGroup]:
    """Hold a placement group for the block, which an autoscaler sees as demand."""
    demand = ray.util.placement_group([{"CPU": 1, kind: 1}] * count)
    try:
        yield demand
    finally:
        ray.util.remove_placement_group(demand)
