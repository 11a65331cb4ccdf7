"""SelfLearning (Han et al., ICCV 2019): prototypes of each class give a second label."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from weakshot.core.objectives.base import Batch
from weakshot.core.rng import generator
from weakshot.jobs.methods.baselines.objective import Adapting, mean_cross_entropy
from weakshot.jobs.methods.baselines.trainer import BaselineTrainer

PROTOTYPES, SAMPLE, ROUNDS = 8, 1280, 3
DENSE_QUANTILE, MAX_LIKENESS = 0.6, 0.95


def prototypes_of(x: Tensor) -> Tensor:
    """The densest of a class's unit rows, leaving out any that is too like a denser one."""
    similarity = x @ x.T
    density = (similarity > similarity.quantile(DENSE_QUANTILE)).sum(1)
    order = density.argsort(descending=True, stable=True)
    likeness = similarity[order][:, order].tril(-1).amax(1)
    return x[order[likeness < MAX_LIKENESS][:PROTOTYPES]]


def pseudo_labels(x: Tensor, class_rows: list[np.ndarray], seed: int) -> Tensor:
    """The class whose prototypes have the greatest mean cosine."""
    x, rng = normalize(x), generator(seed, "prototypes")
    means = [prototypes_of(x[rng.permutation(rows)[:SAMPLE]]).mean(0) for rows in class_rows]
    return (x @ torch.stack(means).T).argmax(1)


class SelfLearning(Adapting):
    def loss(self, step: int, batch: Batch, *more: Batch) -> Tensor:
        logits, weights = self.logits(batch.inputs), batch.extras["weights"]
        given = mean_cross_entropy(logits, batch.labels, weights)
        return (given + mean_cross_entropy(logits, batch.extras["pseudo"], weights)) / 2


def run(trainer: BaselineTrainer) -> Tensor:
    (model,) = trainer.fit(Adapting, share=1 / ROUNDS)
    for _ in range(ROUNDS - 1):
        x = trainer.represent(model, trainer.train)
        pseudo = pseudo_labels(x, trainer.train.class_rows(), trainer.config.seed).cpu().numpy()
        (model,) = trainer.fit(
            SelfLearning, start=model, share=1 / ROUNDS, extras={"pseudo": pseudo}
        )
    return trainer.logits(model)
