"""A network on disk: model.safetensors, and model.json to say what it holds."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from weakshot.core.errors import UsageError
from weakshot.core.models.backbones import Backbone, BackboneSpec
from weakshot.core.models.calibration import CalibratedHead, Calibration
from weakshot.core.models.classifier import ClassifierHead
from weakshot.data_pipes.storage.cache import local_copy
from weakshot.data_pipes.storage.files import read_json, replacing, write_json
from weakshot.data_pipes.storage.locations import Location

MODEL_VERSION = 1
DESCRIPTION = "model.json"
WEIGHTS = "model.safetensors"


def dense(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous CPU copies of the tensors.

    ZeRO keeps parameters as views of one buffer, which safetensors refuses to save.
    """
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }


def save_tensors(path: Location, tensors: Mapping[str, Tensor]) -> None:
    """Write tensors from any device to a safetensors file, atomically."""
    save_dense(path, dense(tensors))


def save_dense(
    path: Location, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    """Write tensors that have already been through `dense`, with optional metadata."""
    with replacing(path) as scratch:
        # Not save_file, which ignores the umask, and reports a full disk as no OSError.
        scratch.write_bytes(save(tensors, metadata))


def load_tensors(path: Location, prefix: str = "") -> dict[str, Tensor]:
    """Load onto the CPU the tensors whose names start with `prefix`, and strip that prefix."""
    try:
        with safe_open(local_copy(path), "pt") as file:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            return {name.removeprefix(prefix): file.get_tensor(name) for name in names}
    except (FileNotFoundError, SafetensorError) as error:
        raise UsageError(
            f"{path} is missing or damaged ({error}). Restore or remake it."
        ) from error


def save_network(
    folder: Location, state: Mapping[str, Tensor], spec: BackboneSpec | None, **about: Any
) -> None:
    """Store a state dict whose keys start with `backbone.`, `head.` or `calibration.`.

    `spec` is None for a head on stored features. `about` adds JSON values to model.json.
    """
    save_tensors(folder / WEIGHTS, state)
    backbone = None if spec is None else asdict(spec)
    write_json(folder / DESCRIPTION, MODEL_VERSION, {"backbone": backbone, **about})


def describe(folder: Location) -> dict[str, Any]:
    """Read a saved network's model.json."""
    return read_json(folder / DESCRIPTION, MODEL_VERSION)


def load_spec(folder: Location) -> BackboneSpec:
    """Read a saved network's backbone description, or raise `UsageError` if it has none."""
    if (spec := describe(folder)["backbone"]) is None:
        raise UsageError(
            f"{folder} was trained on features, and has no backbone to read images with."
        )
    return BackboneSpec(**spec)


def load_backbone(folder: Location) -> Backbone:
    """Rebuild a saved network's backbone on the CPU, in evaluation mode."""
    backbone = Backbone(load_spec(folder))
    backbone.load_state_dict(load_tensors(folder / WEIGHTS, "backbone."))
    return backbone


def load_head(folder: Location) -> dict[str, Tensor]:
    """Return the state dict of a saved network's head, for that head's `restore`."""
    return load_tensors(folder / WEIGHTS, "head.")


def load_calibrated_head(folder: Location) -> CalibratedHead:
    """Rebuild a saved classifier's head on the CPU, with its calibration if it has one."""
    state = load_tensors(folder / WEIGHTS, "calibration.")
    head = ClassifierHead.restore(load_head(folder))
    return CalibratedHead(head, Calibration.restore(state) if state else None).eval()
