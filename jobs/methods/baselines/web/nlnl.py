"""NLNL (Kim et al., ICCV 2019): learn what an image is not, then trust the confident labels."""

from torch import Tensor
from torch.nn.functional import one_hot

from weakshot.core.objectives.base import Batch
from weakshot.jobs.methods.baselines.objective import Baseline, mean_cross_entropy
from weakshot.jobs.methods.baselines.trainer import BaselineTrainer

CONFIDENT = 0.5


class NLNL(Baseline):
    def loss(self, step: int, batch: Batch, *more: Batch) -> Tensor:
        logits, stage = self.logits(batch.inputs), 3 * step // self.setup.steps
        p, classes = logits.softmax(1), logits.shape[1]
        chance = p.detach().gather(1, batch.labels[:, None])[:, 0]
        weights = batch.extras["weights"] * (chance >= (0, 1 / classes, CONFIDENT)[stage])
        if stage == 2:
            return mean_cross_entropy(logits, batch.labels, weights)
        # Every other class is a complementary label: the limit of drawing many, as the authors do.
        denials = -(1 - p).clamp_min(1e-5).log() * (1 - one_hot(batch.labels, classes))
        return (weights * denials.sum(1)).mean()


def run(trainer: BaselineTrainer) -> Tensor:
    return trainer.logits(trainer.fit(NLNL)[0])
