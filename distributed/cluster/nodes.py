"""Running a function on particular nodes of a cluster."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import ray
from ray.exceptions import RayError

from weakshot.core.errors import UsageError
from weakshot.distributed.cluster.capacity import is_head, live_nodes
from weakshot.distributed.cluster.connect import joined
from weakshot.distributed.cluster.probe import on_node

Result = TypeVar("Result")


class Visit(NamedTuple):
    """One node, and what a function returned there."""

    address: str
    is_head: bool
    resources: dict[str, float]
    result: Any
    """The function's result, or the `RayError` if it failed."""


def on_every_node(address: str, function: Callable[[], object]) -> list[Visit]:
    """Run `function` on every live node of the cluster at `address`. The head is listed first."""
    with joined(address):
        nodes = live_nodes()
        pending = [on_node(node["NodeID"], function) for node in nodes]
        return [
            Visit(node["NodeManagerAddress"], is_head(node), node["Resources"], _outcome(result))
            for node, result in zip(nodes, pending, strict=True)
        ]


def on_head(function: Callable[[], Result]) -> Result:
    """Run `function` on the head of the current cluster, and return its result.

    A `UsageError` or `OSError` from it is raised as itself, without Ray's wrapper.
    """
    with joined("auto"):
        try:
            return ray.get(on_node(next(filter(is_head, live_nodes()))["NodeID"], function))
        except ray.exceptions.RayTaskError as error:
            raise error.cause if isinstance(error.cause, UsageError | OSError) else error from None


def _outcome(result: ray.ObjectRef) -> object:
    try:
        return ray.get(result)
    except RayError as error:
        return error
