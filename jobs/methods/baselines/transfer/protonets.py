"""ProtoNets (Snell et al., NeurIPS 2017): episodes on the base classes, then the nearest mean."""

from torch import Tensor

from weakshot.core.objectives.base import Batch
from weakshot.jobs.methods.baselines.episodes import class_means, few_shot_layout, query_loss, split
from weakshot.jobs.methods.baselines.objective import Adapting
from weakshot.jobs.methods.baselines.trainer import BaselineTrainer, Data

LAYOUT = few_shot_layout()


def nearness(queries: Tensor, means: Tensor) -> Tensor:
    """Minus the squared distance, up to a constant for each query."""
    return 2 * queries @ means.mT - means.square().sum(-1).unsqueeze(-2)


class ProtoNets(Adapting):
    def loss(self, step: int, batch: Batch, *more: Batch) -> Tensor:
        support, queries = split(self.represent(batch.inputs), LAYOUT)
        return query_loss(nearness(queries, support.mean(2)))


def run(trainer: BaselineTrainer) -> Tensor:
    """The web images are ignored, unless some class has no clean one."""
    (model,), shots = trainer.fit(ProtoNets, trainer.base, layout=LAYOUT), trainer.train
    if "clean" in trainer.splits and trainer.splits["clean"].classes == shots.classes:
        shots = Data(trainer.splits, "clean")
    means = class_means(trainer.represent(model, shots), shots.class_rows())
    return nearness(trainer.represent(model, trainer.test), means)
