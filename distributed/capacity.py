"""What a Ray cluster has, and whether it can grow. It needs Ray alone, so a bare head can ask."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
from ray.util.placement_group import PlacementGroup

from weakshot.core.errors import UsageError

VERDICT_SECONDS = 30
"""An autoscaler looks at its cluster's demands every 5 seconds."""
_HEAD = "node:__internal_head__"


def live_nodes() -> list[dict[str, Any]]:
    """The head comes first."""
    leaving = draining_nodes()
    nodes = (node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in leaving)
    return sorted(nodes, key=is_head, reverse=True)


def draining_nodes() -> set[str]:
    """Those that got SIGTERM or a notice of preemption."""
    return set(ray._private.state.state.get_draining_nodes())


def is_head(node: dict[str, Any]) -> bool:
    return _HEAD in node["Resources"]


def slots(kind: str) -> int:
    return sum(int(node["Resources"].get(kind, 0)) for node in live_nodes())


def default_workers() -> int:
    return max(1, slots("GPU"))


@contextmanager
def growing_to(workers: int) -> Iterator[PlacementGroup | None]:
    """Yield the demand that the cluster has agreed to grow for, or None if it need not grow."""
    kinds = [kind for kind in ("GPU", "CPU") if slots(kind)][:1]
    if kinds and workers <= slots(kinds[0]):
        yield None
        return
    kinds = kinds or ["GPU", "CPU"]
    for kind in kinds if is_autoscaler_v2(fetch_from_server=True) else ():
        demand = ray.util.placement_group([{"CPU": 1, kind: 1}] * workers)
        try:
            if _will_be_met(demand):
                yield demand
                return
        finally:
            ray.util.remove_placement_group(demand)
    raise UsageError(
        f"--workers {workers} needs as many {kinds[-1]}s. The cluster has {slots(kinds[-1])}, and "
        "cannot grow to that. Use fewer workers, or add nodes."
    )


def _will_be_met(demand: PlacementGroup) -> bool:
    client = GcsClient(ray.get_runtime_context().gcs_address)
    deadline = time.monotonic() + VERDICT_SECONDS
    while time.monotonic() < deadline:
        if demand.wait(0.5):
            return True
        state = GetClusterStatusReply.FromString(client.get_cluster_status()).autoscaling_state
        if any(demand.id.hex() in gang.details for gang in state.infeasible_gang_resource_requests):
            return False
    return bool(state.pending_instance_requests or state.pending_instances)
