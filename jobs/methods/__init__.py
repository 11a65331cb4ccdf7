"""The methods that `--method` chooses from. To add one, write its file and add a line here.

- `auto.py`: the default, which weighs every kind of evidence that the run has.
  `auto_inputs.py` gathers that evidence, and `auto_results.py` reports what it found.
- `simtrans.py`: similarity learnt on the base classes.
- `relevance.py`: SimNoiPro, the GCN and their peers, which judge by a few clean images.
- `plain.py`: no denoising.
- `baselines/`: the papers' baselines, which only `weakshot reproduce` runs.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from weakshot.core.errors import UsageError
from weakshot.core.settings import HeadKind
from weakshot.jobs.config import Config
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.stages.classifier import Guidance
from weakshot.jobs.stages.scores import Scores

DEFAULT = "auto"
METHODS = {
    "auto": "auto:AUTO",
    "simtrans": "simtrans:SIMTRANS",
    "simnoipro": "relevance:SIMNOIPRO",
    "gcn": "relevance:GCN",
    "plain": "plain:PLAIN",
    "mlp": "relevance:MLP",
    "label-propagation": "relevance:LABEL_PROPAGATION",
    "similarity": "relevance:SIMILARITY",
    "beta-weighting": "relevance:BETA_WEIGHTING",
    "clean-prototype": "relevance:CLEAN_PROTOTYPE",
}
"""From each name to its `Method`, as `module:variable` in this package."""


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
    """A way to score the web images, and its traits.

    No code outside this package compares a method's name. It reads these traits instead.
    """

    score: Callable[[RunContext, Splits, Config], Scoring]
    """Scores the web images. The config that it gets is complete."""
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
    reads_words: bool = False
    """Whether it learns from the class names and the captions."""
    finetunes: bool = False
    """Whether, with --finetune, it scores on a backbone that it trains, not on the given one."""
    by_likeness: bool = True
    """Whether it expects each class's images to look alike, which a catch-all's need not."""
    relabels: bool = False
    """Whether it gives an `issue`, a `suggested_label` and a probability as its score. Such a
    method applies the review itself."""
    mirrors: bool = True
    """Whether fine-tuning mirrors images by default. The papers' methods do, as they were made for
    photos. A method for any subject must not, since a mirrored IV is a VI."""

    @property
    def trains_simnet(self) -> bool:
        return "simnet" in self.sections


def method_named(name: str | None) -> Method:
    """Import and return the method of that name. None stands for the default."""
    if (name := DEFAULT if name is None else name) not in METHODS:
        raise UsageError(f"Unknown method {name!r}. Choose from {', '.join(METHODS)}.")
    return resolve_name(f"{__name__}.{METHODS[name]}")


def choose_method(name: str | None, given: Collection[str]) -> str:
    """Check the named method against the roles that were `given`, and return its name."""
    missing = (f"--{role}" for role in method_named(name).needs if role not in given)
    if needs := " and ".join(missing):
        raise UsageError(f"The method {name} needs {needs}. Give that, or use --method {DEFAULT}.")
    return name or DEFAULT
