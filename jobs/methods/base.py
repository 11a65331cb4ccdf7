"""What a method is: a function that scores the web images, and the traits that others ask about."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from weakshot.core.settings import HeadKind
from weakshot.jobs.config.schema import Config
from weakshot.jobs.pipeline.context import RunContext
from weakshot.jobs.pipeline.splits import Splits
from weakshot.jobs.stages.classifier import Guidance
from weakshot.jobs.stages.scores import Scores


@dataclass(frozen=True)
class Scoring:
    """What a method concludes."""

    scores: Scores
    guidance: Guidance = field(default_factory=Guidance)
    """How the classifier is to be trained. The default trusts every label."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """Further entries for metrics.json."""


@dataclass(frozen=True)
class Method:
    """No code outside this package compares a method's name. It reads these instead."""

    score: Callable[[RunContext, Splits, Config], Scoring]
    needs: tuple[str, ...] = ()
    """The sets that it needs besides the web images."""
    check: Callable[[Mapping[str, Counter[str]]], None] = lambda counts: None
    """Takes each set's images by class, and raises a UsageError if it cannot learn from them."""
    classifier: HeadKind = "linear"
    """Its default head on frozen features."""
    sections: tuple[str, ...] = ()
    """The sections of the settings that only it reads."""
    denoises: bool = True
    """False if it trusts every label, and so learns nothing from --base either."""
    uses_base: bool = False
    """Whether it learns from --base where that is given."""
    finetunes: bool = False
    """Whether, with --finetune, it scores on a backbone that it trains, not on the given one."""
    by_likeness: bool = True
    """Whether it expects each class's images to look alike, which a catch-all's need not."""
    relabels: bool = False
    """Whether it gives an `issue`, a `suggested_label` and a probability as its score. Such a
    method applies the review itself."""

    @property
    def trains_simnet(self) -> bool:
        return "simnet" in self.sections
