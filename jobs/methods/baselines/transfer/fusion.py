"""Fusion1 and Fusion2 (SimTrans, section 5.4): the mean of two methods' probabilities."""

from torch import Tensor

from weakshot.jobs.methods.baselines.trainer import BaselineTrainer
from weakshot.jobs.methods.baselines.transfer import meta_baseline
from weakshot.jobs.methods.baselines.web import divide_mix, somnet


def fused(first: Tensor, second: Tensor) -> Tensor:
    return first.log_softmax(1).logaddexp(second.log_softmax(1))


def first(trainer: BaselineTrainer) -> Tensor:
    return fused(somnet.run(trainer), meta_baseline.run(trainer))


def second(trainer: BaselineTrainer) -> Tensor:
    return fused(divide_mix.run(trainer), meta_baseline.run(trainer))
