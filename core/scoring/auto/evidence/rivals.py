"""Where a wrong image belongs: in another class, or in none.

The noise model sends it to the class that it is nearest to, even if it is an outlier that is only a
little like that class. It would then train under a wrong label, so the names must agree.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.evidence.base import Evidence, Round, rows_of
from weakshot.core.scoring.auto.evidence.gates import TINY
from weakshot.core.scoring.auto.evidence.names import NameFits
from weakshot.core.scoring.auto.noise import Posterior


@dataclass(frozen=True)
class Rivals(Evidence):
    """Evidence on which other class a row shows. It changes no row's score."""

    names: NameFits

    def take(self, rows: Tensor) -> Evidence:
        return Rivals(NameFits(*(rows_of(column, rows) for column in self.names)))

    def revise(self, posterior: Posterior, state: Round) -> Posterior:
        """In the last round, keep a flip only as far as that class's name fits the row."""
        data, (fit, rival, rival_fit) = state.data, self.names
        weights = posterior.meant[:, 0] * data.noisy * fit.isfinite()
        if not state.is_last or weights.sum() == 0:
            return posterior
        usual = (weights @ fit.nan_to_num() / weights.sum()).clamp_min(TINY)
        fits = (CONSTANTS.rival_slope * (rival_fit / usual - CONSTANTS.rival_fit)).sigmoid()
        others, flips = state.candidates.classes[:, 1:].long(), posterior.meant[:, 1:]
        is_named = data.by_class(fit.isfinite().float())[others] > 0
        is_judged = rival_fit.isfinite()[:, None] & is_named & ~data.is_other[:, None]
        # The names' choice also gets half of what the noise model gave to other origins.
        chosen = fits[:, None] * (flips + 1 - posterior.meant[:, :1]) / 2
        revised = torch.where(is_judged, torch.where(others == rival[:, None], chosen, 0), flips)
        room = (1 - posterior.meant[:, :1]) / revised.sum(1, keepdim=True).clamp_min(1e-9)
        meant = torch.cat([posterior.meant[:, :1], revised * room.clamp_max(1)], 1)
        return posterior._replace(meant=meant, stray=posterior.stray * ~is_judged.any(1))
