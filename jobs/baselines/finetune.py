"""Finetune (SimTrans, section 5.4): train on the base and web sets together, then on the web's."""

from torch import Tensor

from weakshot.jobs.baselines.lab import Data, Lab
from weakshot.jobs.baselines.objective import Adapting


def run(lab: Lab) -> Tensor:
    (start,) = lab.fit(Adapting, Data(lab.job, *dict.fromkeys([*lab.train.sets, "base"])))
    return lab.logits(lab.fit(Adapting, start=start)[0])
