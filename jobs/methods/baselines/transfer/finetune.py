"""Finetune (SimTrans, section 5.4): train on the base and web sets together, then on the web's."""

from torch import Tensor

from weakshot.jobs.methods.baselines.objective import Transferring
from weakshot.jobs.methods.baselines.trainer import Data, Lab

SHARE = 0.5
"""Of the epochs, for each stage, so that web labels are seen as often as in plain training."""


def run(lab: Lab) -> Tensor:
    both = Data(lab.job, *dict.fromkeys([*lab.train.sets, "base"]))
    (start,) = lab.fit(Transferring, both, share=SHARE, extras={"trusted": both.trusted})
    return lab.logits(
        lab.fit(Transferring, start=start, share=SHARE, extras={"trusted": lab.train.trusted})[0]
    )
