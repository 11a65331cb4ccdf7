"""Fusion1 and Fusion2 (SimTrans, section 5.4): the mean of two methods' probabilities."""

from torch import Tensor

from weakshot.jobs.methods.baselines.trainer import Lab
from weakshot.jobs.methods.baselines.transfer import meta_baseline
from weakshot.jobs.methods.baselines.web import divide_mix, somnet


def fused(first: Tensor, second: Tensor) -> Tensor:
    return first.log_softmax(1).logaddexp(second.log_softmax(1))


def first(lab: Lab) -> Tensor:
    return fused(somnet.run(lab), meta_baseline.run(lab))


def second(lab: Lab) -> Tensor:
    return fused(divide_mix.run(lab), meta_baseline.run(lab))
