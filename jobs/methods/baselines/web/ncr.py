"""NCR (Iscen et al., CVPR 2022): a prediction should agree with those of its batch neighbours."""

from torch import Tensor
from torch.nn.functional import normalize

from weakshot.core.objectives.base import Batch
from weakshot.jobs.methods.baselines.objective import Baseline, divergence, mean_cross_entropy
from weakshot.jobs.methods.baselines.trainer import BaselineTrainer

NEIGHBOURS, TEMPERATURE, SHARE = 10, 2, 0.3


def inconsistency(x: Tensor, logits: Tensor) -> Tensor:
    """KL from each row's prediction to the similarity-weighted mean of its neighbours'."""
    unit, log_p = normalize(x), (logits / TEMPERATURE).log_softmax(1)
    similarity = (unit @ unit.T).clone().fill_diagonal_(-2)
    nearest = similarity.topk(max(1, min(NEIGHBOURS, len(x) - 1)))
    shares = normalize(nearest.values.clamp_min(1e-6), p=1)
    wanted = (shares.log()[..., None] + log_p[nearest.indices]).logsumexp(1)
    return TEMPERATURE**2 * divergence(log_p, wanted)


class NCR(Baseline):
    def loss(self, step: int, batch: Batch, *more: Batch) -> Tensor:
        logits = self.head.linear(x := self.represent(batch.inputs))
        fit = mean_cross_entropy(logits, batch.labels, batch.extras["weights"])
        return (1 - SHARE) * fit + SHARE * inconsistency(x, logits).mean()


def run(trainer: BaselineTrainer) -> Tensor:
    return trainer.logits(trainer.fit(NCR)[0])
