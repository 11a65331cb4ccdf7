"""A submitted job: it puts the shipped inputs and the backbone in place, then runs the command."""

import json
import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from weakshot.core.errors import UsageError
from weakshot.data_pipes.sources.spec import parse_spec
from weakshot.data_pipes.storage.locations import is_url, locate
from weakshot.data_pipes.storage.store import Store
from weakshot.distributed.cluster.capacity import CHECKED_RESOURCE
from weakshot.distributed.cluster.nodes import on_head
from weakshot.distributed.runtime.devices import leased_device
from weakshot.jobs.config import Config, load_config
from weakshot.jobs.inputs.path_use import PathUse
from weakshot.jobs.methods import method_named
from weakshot.jobs.pipeline import RunContext
from weakshot.jobs.stages.backbone import locate_backbone, store_backbone
from weakshot.jobs.stages.words.text_model import choose_text_model, share_text_model
from weakshot.jobs.submit.request import Request
from weakshot.jobs.submit.shipping import SHIPPED, unpack


def arrive(file: Path, scratch: Path) -> tuple[list[str], dict[str, Any]]:
    """Read a submitted request, and unpack the inputs that came with it.

    Args:
        file: The job.json that `submit` wrote. inputs.tar lies beside it.
        scratch: A folder that lasts as long as the command.

    Returns:
        The command's names, such as ["bench", "all"], and its parameters for this cluster.
    """
    sent = json.loads(file.read_bytes())
    sent["uses"] = {name: PathUse(*use) for name, use in sent["uses"].items()}
    request = Request(**sent)
    is_run = request.config is not None
    # A run's workers read its inputs too, and a later job must find them where they were.
    folder = locate(request.given["out"]) / "inputs" if is_run else scratch
    unpack(file.with_name("inputs.tar"), folder)
    given = request.with_paths(lambda value: value.replace(SHIPPED, str(folder))).given
    if request.runs_alone:
        given.pop("workers", None)
        # `submit` has leased a GPU for it or else it has none, whatever the node may hold.
        if os.environ.pop(CHECKED_RESOURCE) == "GPU":
            leased_device(gpu=True)
        else:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        given["address"] = "auto"
    if request.config is not None:
        (scratch / "config.yaml").write_text(request.config, encoding="utf-8")
        given["config"] = str(scratch / "config.yaml")
        if _needs_one_backbone(request, given):
            names = ("backbone", "text_model", "out", "store")
            config = load_config(given["config"], {name: given.get(name) for name in names})
            given |= _fetched(config)
    return request.command, given


def _needs_one_backbone(request: Request, given: dict[str, Any]) -> bool:
    """Whether the whole job uses one backbone, which has to be downloaded from the hub."""
    backbone = given.get("backbone", "")
    if given.get("dry_run") or backbone.startswith("/") or is_url(backbone):
        return False
    if request.command == ["tune"]:
        from weakshot.jobs.tune.space import read_space
        from weakshot.jobs.tune.trial import shapes_the_backbone

        if shapes_the_backbone(read_space(given.get("space"), given.get("vary", [])).domains):
            return False
    return all(parse_spec(web).location.suffix.lower() != ".npz" for web in given["web"])


def _fetched(config: Config) -> dict[str, str]:
    """Have the head download the models into the store, and return the flags that name them there.

    Workers may have no internet. If the head fails too, the names stay, and the run tries itself.
    """
    store = Store(config.store_folder())
    try:
        store.root.mkdir(parents=True, exist_ok=True)
        return on_head(partial(_store, config, store))
    except (UsageError, OSError):
        return {}


def _store(config: Config, store: Store) -> dict[str, str]:
    if isinstance(store.root, Path) and not store.root.is_dir():  # The head does not mount it.
        return {}
    context, config = RunContext(store), replace(config, text_model=choose_text_model(config))
    backbone = store_backbone(context, config, locate_backbone(config)).path
    reads = method_named(config.method).reads_words
    text_model = share_text_model(context, config) if reads else str(config.text_model)
    return {"backbone": str(backbone), "text_model": text_model}


def run_submitted(root: Any, file: Path) -> None:
    """Run the command that `file` describes. `root` is the `weakshot` command group."""
    with tempfile.TemporaryDirectory(prefix="weakshot-") as scratch:
        command, defaults = arrive(file, Path(scratch))
        for name in reversed(command):
            defaults = {name: defaults}
        root.main(prog_name="weakshot", args=command, default_map=defaults)
