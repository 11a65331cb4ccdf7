"""Distillation (SimTrans, section 5.4): also predict what a base classifier says of each image."""

from torch import Tensor, nn

from weakshot.core.objectives.base import Batch
from weakshot.jobs.methods.baselines.objective import (
    Adapting,
    Head,
    Shape,
    Transferring,
    divergence,
)
from weakshot.jobs.methods.baselines.trainer import BaselineTrainer

TEMPERATURE = 2


class TwoTaskHead(Head):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.base = nn.Linear(shape.width, shape.base_classes)


class Distillation(Transferring):
    HEAD = TwoTaskHead

    def loss(self, step: int, batch: Batch, *more: Batch) -> Tensor:
        x = self.represent(batch.inputs)
        both = (batch.extras["teacher"], self.head.base(x))
        gap = divergence(*((logits / TEMPERATURE).log_softmax(1) for logits in both)).mean()
        return self.fit(x, batch) + TEMPERATURE**2 * gap


def run(trainer: BaselineTrainer) -> Tensor:
    (teacher,) = trainer.fit(Adapting, trainer.base)
    logits = trainer.logits(teacher, trainer.train).half().cpu().numpy()
    extras = {"teacher": logits, "trusted": trainer.train.trusted}
    return trainer.logits(trainer.fit(Distillation, extras=extras)[0])
