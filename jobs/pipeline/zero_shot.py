"""Where the class names point in the backbone's features, for a classifier to lean towards.

Every web image teaches this, wrong ones too, so it helps most where few of them are right.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from weakshot.data_pipes.loader.features import CHUNK_ROWS, FeatureStore

RIDGE = 0.5
"""As a share of the features' mean variance. It was chosen on held-out web images."""


@dataclass(frozen=True)
class ZeroShot:
    """An image-text model's classifier, and the web images that the model has seen."""

    names: dict[str, np.ndarray]
    """The embedding [E] of each class whose name passed its test."""
    sample: FeatureStore
    """The images' embeddings [n, E]."""

    def directions(
        self, web: FeatureStore, withheld: np.ndarray, centre: Tensor, classes: list[str]
    ) -> Tensor:
        """Return unit weights [C, D] that imitate it on the features of `web`, about `centre` [D].

        They are a ridge regression on the names' logits. A class without a name gets zeros.
        """
        ids = np.setdiff1d(np.intersect1d(self.sample.column("id"), web.column("id")), withheld)
        width, weights = len(centre), torch.zeros(len(classes), len(centre))
        named = [number for number, name in enumerate(classes) if name in self.names]
        if len(named) < 2 or not len(ids):
            return weights
        scatter, products = torch.zeros(width, width), torch.zeros(width, len(self.sample.mean))
        sums, target_sums = torch.zeros(width), torch.zeros(len(self.sample.mean))
        for part in np.array_split(ids, -(-len(ids) // CHUNK_ROWS)):
            x = normalize(torch.from_numpy(web.file[web.rows_at(part)]).float() - centre)
            y = normalize(torch.from_numpy(self.sample.file[self.sample.rows_at(part)]).float())
            scatter, products = scatter + x.T @ x, products + x.T @ y
            sums, target_sums = sums + x.sum(0), target_sums + y.sum(0)
        products -= sums.outer(target_sums / len(ids))
        scatter.diagonal().add_(RIDGE * len(ids) / width)
        names = torch.from_numpy(np.stack([self.names[classes[number]] for number in named]))
        weights[named] = (names - names.mean(0)) @ torch.linalg.solve(scatter, products).T
        return normalize(weights)
