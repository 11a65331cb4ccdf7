"""The papers' baselines. Only `weakshot reproduce` runs them, and docs/baselines.md describes each.

A baseline is a function from a `Lab` to the test set's logits.
"""

from typing import NamedTuple


class Entry(NamedTuple):
    function: str
    """As `module.function`."""
    passes: float = 1
    """Its cost on the training set, in plain trainings. Estimates use it."""
    base_passes: float = 0
    """The same on the base set, which it needs unless this is 0."""
    parts: tuple[str, ...] = ()
    """The baselines whose trainings it shares."""


BASELINES = {
    "euclidean-source": Entry("metric_sources.euclidean", 1, 1),
    "cosine-source": Entry("metric_sources.cosine", 1, 1),
    "selflearning": Entry("self_learning.run"),
    "metacleaner": Entry("meta_cleaner.run"),
    "curriculumnet": Entry("curriculum_net.run", 2),
    "somnet": Entry("somnet.run"),
    "dividemix": Entry("divide_mix.run", 6),
    "learntolearn": Entry("learn_to_learn.run"),
    "nlnl": Entry("nlnl.run"),
    "jocor": Entry("jocor.run", 2),
    "metabaseline": Entry("meta_baseline.run", 0, 2),
    "maml": Entry("maml.run", 1, 1),
    "snail": Entry("snail.run", 0, 2),
    "distillation": Entry("distillation.run", 1, 1),
    "finetune": Entry("finetune.run", 1, 0.5),
    "fusion1": Entry("fusion.first", 0, 0, ("somnet", "metabaseline")),
    "fusion2": Entry("fusion.second", 0, 0, ("dividemix", "metabaseline")),
    "protonets": Entry("protonets.run", 0, 1),
    "gjs": Entry("gjs.run", 2),
    "ncr": Entry("ncr.run"),
}


def needs_base(name: str) -> bool:
    return BASELINES[name].base_passes > 0 or any(map(needs_base, BASELINES[name].parts))
