"""Finetune (SimTrans, section 5.4): train on the base and web sets together, then on the web's."""

from torch import Tensor

from weakshot.jobs.methods.baselines.objective import Transferring
from weakshot.jobs.methods.baselines.trainer import BaselineTrainer, Data

SHARE = 0.5
"""Of the epochs, for each stage, so that web labels are seen as often as in plain training."""


def run(trainer: BaselineTrainer) -> Tensor:
    both = Data(trainer.splits, *dict.fromkeys([*trainer.train.sets, "base"]))
    (start,) = trainer.fit(Transferring, both, share=SHARE, extras={"trusted": both.trusted})
    extras = {"trusted": trainer.train.trusted}
    return trainer.logits(trainer.fit(Transferring, start=start, share=SHARE, extras=extras)[0])
