"""JoCoR (Wei et al., CVPR 2020): two networks agree, and learn from their smallest joint losses."""

import math
from collections.abc import Iterator, Mapping

from torch import Tensor
from torch.nn.functional import nll_loss

from weakshot.core.objectives.base import Batch, Phase
from weakshot.core.world import World
from weakshot.jobs.methods.baselines.objective import TwoNetworks, divergence, logits_of
from weakshot.jobs.methods.baselines.trainer import BaselineTrainer

AGREEMENT, NOISE, RAMP_SHARE = 0.85, 0.3, 0.1


def joint_loss(first: Tensor, second: Tensor, batch: Batch, dropped: float) -> Tensor:
    """Of two networks' log-probabilities, without the share `dropped` of the largest."""
    fit = nll_loss(first + second, batch.labels, reduction="none")
    disagreement = divergence(first, second) + divergence(second, first)
    each = (1 - AGREEMENT) * fit + AGREEMENT * disagreement
    kept = each.topk(math.ceil((1 - dropped) * len(each)), largest=False)
    return (kept.values * batch.extras["weights"][kept.indices]).mean()


class JoCoR(TwoNetworks):
    def phases(self, step: int, batches: Mapping[str, Batch], world: World) -> Iterator[Phase]:
        (batch,) = batches.values()
        dropped = NOISE * min(1, step / (RAMP_SHARE * self.setup.steps))
        both = [logits_of(network, batch.inputs).log_softmax(1) for network in self.networks]
        for name, mine, other in zip(self.NETWORKS, both, reversed(both), strict=True):
            loss = joint_loss(mine, other.detach(), batch, dropped)
            yield Phase(name, loss, {name: loss})


def run(trainer: BaselineTrainer) -> Tensor:
    return trainer.logits(trainer.fit(JoCoR)[0])
