"""MAML (Finn et al., ICML 2017): a start from which a few steps solve a task.

The inner steps adapt the last layer alone, from zero, and the outer step goes through them.
"""

import torch
from torch import Tensor

from weakshot.core.objectives.base import Batch
from weakshot.jobs.methods.baselines.episodes import few_shot_layout, query_loss, split
from weakshot.jobs.methods.baselines.objective import Adapting, Transferring
from weakshot.jobs.methods.baselines.trainer import BaselineTrainer

INNER_STEPS, INNER_RATE = 5, 0.01
LAYOUT = few_shot_layout(queries=2, tasks=4)


def adapted(support: Tensor) -> Tensor:
    """The support [tasks, ways, shots, D] -> each task's classifier, [tasks, D, ways]."""
    tasks, ways, shots, width = support.shape
    x, weights = support.flatten(1, 2), support.new_zeros(tasks, width, ways)
    targets = torch.eye(ways, device=x.device).repeat_interleave(shots, 0)
    for _ in range(INNER_STEPS):
        weights = weights - INNER_RATE * x.mT @ ((x @ weights).softmax(2) - targets) / len(targets)
    return weights


class MAML(Adapting):
    def loss(self, step: int, batch: Batch, *more: Batch) -> Tensor:
        support, queries = split(self.represent(batch.inputs), LAYOUT)
        return query_loss(queries @ adapted(support))


def run(trainer: BaselineTrainer) -> Tensor:
    (start,) = trainer.fit(MAML, trainer.base, layout=LAYOUT)
    (model,) = trainer.fit(Transferring, start=start, extras={"trusted": trainer.train.trusted})
    return trainer.logits(model)
