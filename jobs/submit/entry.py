"""A submitted job: it puts the shipped inputs and the backbone in place, then runs the command."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from weakshot.data_pipes.storage.locations import locate
from weakshot.distributed.nodes import on_head
from weakshot.jobs.config import Config, load_config
from weakshot.jobs.display import Display
from weakshot.jobs.job import Job
from weakshot.jobs.stages.backbone import locate_backbone, store_backbone
from weakshot.jobs.store import Store
from weakshot.jobs.submit.request import INPUTS, Request
from weakshot.jobs.submit.shipping import SHIPPED, unpack

_READ_BY_WORKERS = ("source", "metadata", "lists")


def arrive(file: Path, scratch: Path) -> tuple[list[str], dict[str, Any]]:
    """The command's names, and its parameters as they must be on this cluster."""
    request = Request(**json.loads(file.read_bytes()))
    is_run = request.config is not None
    # A run's workers read its inputs too, and a later job must find them where they were.
    folder = locate(request.given["out"]) / "inputs" if is_run else scratch
    unpack(file.with_name("inputs.tar"), folder)
    alone = any(SHIPPED in str(spec) for _, spec in request.specs(_READ_BY_WORKERS))
    given = request.changed(INPUTS, lambda value: value.replace(SHIPPED, str(folder))).given
    if alone:
        given.pop("workers", None)
    elif request.takes_address:
        given["address"] = "auto"
    if request.config is not None:
        given["config"] = scratch / "config.yaml"
        given["config"].write_text(request.config, encoding="utf-8")
        flags = {name: given.get(name) for name in ("backbone", "out", "store")}
        on_images = not any(spec.location.suffix == ".npz" for _, spec in request.specs(["web"]))
        if on_images and not any(request.specs(["backbone"])) and not given.get("dry_run"):
            given["backbone"] = _fetched(load_config(given["config"], flags))
    return request.command, given


def _fetched(config: Config) -> str:
    """The head downloads the weights, since workers may have no internet."""
    assert config.out is not None
    store = Store(locate(config.store or locate(config.out) / "store"))
    return on_head(partial(_store, config, store))


def _store(config: Config, store: Store) -> str:
    return str(
        store_backbone(Job(config, store, Display(quiet=True)), locate_backbone(config)).path
    )


def run_submitted(app: Callable[..., Any], file: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="weakshot-") as scratch:
        command, defaults = arrive(file, Path(scratch))
        for name in reversed(command):
            defaults = {name: defaults}
        app(prog_name="weakshot", args=command, default_map=defaults)
