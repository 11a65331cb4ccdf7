"""The points at which a kind of evidence can add to `auto`'s model."""

from typing import NamedTuple

from torch import Tensor

from weakshot.core.scoring.auto.components import Candidates, Components, Priors, Responsibilities
from weakshot.core.scoring.auto.noise import Posterior
from weakshot.core.scoring.auto.rows import Labelling


class Sample(NamedTuple):
    """The rows whose features are held in memory."""

    features: Tensor
    """[n, D]."""
    folds: Tensor
    responsibilities: Responsibilities


class Round(NamedTuple):
    """What a round has fitted so far."""

    is_first: bool
    is_last: bool
    data: Labelling
    candidates: Candidates
    priors: Priors
    sharpness: float
    surprising: Tensor
    """A mask [N] of the rows whose label the first round, which trusts labels, did not predict."""
    background: Tensor
    """[N]: the probability of being of no class by the noise model alone."""


def rows_of(column: Tensor, rows: Tensor) -> Tensor:
    """Return column[rows] on the device of `rows`."""
    return column[rows.to(column.device)].to(rows.device)


class Evidence:
    """Hooks into `fit_auto` that do nothing by default.

    A kind overrides those that apply. At each hook, the kinds are called in the order in which
    `fit_auto` was given them.
    """

    def take(self, rows: Tensor) -> "Evidence":
        """Return this evidence for a part's rows. Any tensors that it holds go to their device."""
        return self

    def findings(self) -> dict[str, float]:
        """After the rounds: figures for the user to see."""
        return {}

    def clean_components(self, axes: Tensor, web_rows: int) -> tuple[Tensor, Tensor] | None:
        """Before the rounds: further background components, from rows of no web class.

        Returns their sums and masses [K, P + 1] and their rows' scatter [P, P], on `axes` [P, D].
        """
        return None

    def sharpen(
        self, components: Components, sample: Sample, classes: int, sharpness: float
    ) -> Components:
        """In the last round: better means, before the rows are compared with them."""
        return components

    def revise(self, posterior: Posterior, state: Round) -> Posterior:
        """At the end of each round: a better posterior."""
        return posterior
