"""A model's head alone, which classifies rows of features."""

from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from weakshot.core.errors import UsageError
from weakshot.core.models.classifier import ClassifierHead
from weakshot.data_pipes.loader.features import check_matrix
from weakshot.data_pipes.storage.locations import Location, locate
from weakshot.data_pipes.storage.weights import DESCRIPTION, describe, load_head
from weakshot.distributed.runtime.devices import local_device
from weakshot.jobs.inference.answers import Answers
from weakshot.jobs.output.run_files import complete_results


def find_model(path: str | PathLike[str] | Location) -> Location:
    """The model folder at `path`, or in the run there."""
    given = locate(path)
    complete_results(given.parent if given.name == "model" else given)
    folder = given if (given / DESCRIPTION).is_file() else given / "model"
    if not (folder / DESCRIPTION).is_file() or "classes" not in describe(folder):
        raise UsageError(f"{given} holds no model. Give the `model` folder of a finished run.")
    return folder


class FeatureClassifier:
    """What `weakshot.load` returns for a run on .npz features."""

    classes: list[str]

    def __init__(self, folder: Location, device: str | torch.device | None = None) -> None:
        self.classes = describe(folder)["classes"]
        self._device = local_device() if device is None else torch.device(device)
        with torch.random.fork_rng(devices=[]):  # Loading must not disturb the caller's draws.
            self._head = ClassifierHead.restore(load_head(folder)).to(self._device)

    @torch.inference_mode()
    def probabilities(self, features: Any) -> np.ndarray:
        """Features [N, D] -> [N, C], in the order of `classes`."""
        values = check_matrix(features, "the features")
        if values.shape[1] != self._head.width:
            raise UsageError(
                f"The model takes features {self._head.width} wide, not {values.shape[1]}. "
                "Use those of the network that it was trained on."
            )
        rows = torch.tensor(values.astype(np.float32), device=self._device)
        return self._head(rows).softmax(1).cpu().numpy()

    def predict(self, features: Any, *, top_k: int = 1, threshold: float = 0) -> pa.Table:
        """A row per row: `source` (its number), `label` and `probability`, as for images."""
        answers, rows = Answers(self.classes, top_k, threshold), self.probabilities(features)
        return answers.table(list(map(str, range(len(rows)))), rows)
