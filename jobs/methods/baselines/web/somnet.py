"""SOMNet (Tu et al., CVPR 2020): a self-organising memory of bags weighs their instances.

An instance is a whole image here. The paper's are region proposals.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, one_hot

from weakshot.core.objectives.base import Batch
from weakshot.jobs.methods.baselines.objective import Baseline, Setup
from weakshot.jobs.methods.baselines.trainer import BaselineTrainer
from weakshot.jobs.methods.baselines.web.meta_cleaner import BAG, bag_layout

SLOTS_PER_CLASS, KEY_RATE, DECAY = 4, 0.2, 0.995
NEIGHBOUR_PULL = 0.1


class SOMNet(Baseline):
    keys: Tensor
    """A ring of slots."""
    counts: Tensor
    """[slots, classes]: the bags that each slot has won lately."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        width, classes = setup.shape[:2]
        self.register_buffer("keys", normalize(torch.randn(SLOTS_PER_CLASS * classes, width)))
        self.register_buffer("counts", torch.full((len(self.keys), classes), 1e-3))

    def shares(self, unit: Tensor, labels: Tensor) -> Tensor:
        """[bags, BAG]: how discriminative, times how representative, each one's slot is."""
        value = normalize(self.counts, p=1, dim=1) * normalize(self.counts, p=1, dim=0)
        return normalize(value[(unit @ self.keys.T).argmax(2), labels[:, None]] + 1e-6, p=1)

    def remember(self, bags: Tensor, labels: Tensor) -> None:
        won = one_hot((bags @ self.keys.T).argmax(1), len(self.keys)).float().T
        pull = won + NEIGHBOUR_PULL * (won.roll(1, 0) + won.roll(-1, 0))
        self.keys.copy_(normalize(self.keys + KEY_RATE * pull @ bags))
        self.counts.mul_(DECAY).add_(won @ one_hot(labels, self.counts.shape[1]).float())

    def loss(self, step: int, batch: Batch, *more: Batch) -> Tensor:
        x, labels = self.represent(batch.inputs), batch.labels[::BAG]
        with torch.no_grad():
            unit = normalize(x - x.mean(0)).unflatten(0, (-1, BAG))
            shares = self.shares(unit, labels)[..., None]
            self.remember(normalize((shares * unit).sum(1)), labels)
        return cross_entropy(self.head.linear((shares * x.unflatten(0, (-1, BAG))).sum(1)), labels)


def run(trainer: BaselineTrainer) -> Tensor:
    return trainer.logits(trainer.fit(SOMNet, layout=bag_layout(trainer))[0])
