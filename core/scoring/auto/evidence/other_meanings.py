"""Another meaning of a class's name, such as the car in a search for jaguars.

If a class's shots crowd into one part of its pool, the rest of the pool gets a mean of its own.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.evidence.base import Evidence, Round, rows_of
from weakshot.core.scoring.auto.evidence.gates import TINY, expected_share, log_likelihood, ramp
from weakshot.core.scoring.auto.noise import Posterior, minimise


@dataclass(frozen=True)
class OtherMeanings(Evidence):
    """Evidence that the web images far from a class's shots show something else of that name."""

    closeness: Tensor
    """[N]: each row's `closeness` to its class's shots, or NaN if the class has none."""
    named: bool = False
    """Whether the class names are used. They explain weak signs, which then do not add up."""

    def take(self, rows: Tensor) -> Evidence:
        return replace(self, closeness=rows_of(self.closeness, rows))

    def revise(self, posterior: Posterior, state: Round) -> Posterior:
        """Split each class from what else its name means, if its shots call for that."""
        data, candidates, closeness = state.data, state.candidates, self.closeness
        right, judged = posterior.meant[:, 0], closeness.isfinite()
        if not (judged & data.noisy).any():
            return posterior
        values = closeness.nan_to_num()
        values = values / values[judged & data.noisy].square().mean().sqrt().clamp_min(TINY)
        # The prior means of three values that all classes share: the gate's level, its slope, and
        # the logit of the share of classes that have another meaning.
        centre = torch.tensor([0, 2, expected_share(CONSTANTS.other_meanings, right, data).logit()])
        fitted = centre.clone().requires_grad_()

        def hypotheses() -> tuple[Tensor, Tensor]:
            """A gate for each offset [N, H], and each class's log-odds of those and of none."""
            level, slope, share = fitted
            gates = (
                level + torch.tensor(CONSTANTS.gate_offsets) + slope * values[:, None]
            ).sigmoid()
            odds = log_likelihood(pad(gates, (0, 1), value=1), right, data, judged)
            each = logsigmoid(share) - torch.tensor(float(len(CONSTANTS.gate_offsets))).log()
            return gates, CONSTANTS.shot_trust * odds + torch.stack(
                [*[each] * len(CONSTANTS.gate_offsets), logsigmoid(-share)]
            )

        minimise(
            lambda: (fitted - centre).square().sum() / 2 - hypotheses()[1].logsumexp(1).sum(),
            [fitted],
            20,
        )
        with torch.no_grad():
            gates, odds = hypotheses()
        # `split` [C] is the probability that a class has another meaning, and `gate` [N] is the
        # probability that a row shows the intended one if so.
        split = (1 - odds.softmax(1)[:, -1]) * (data.by_class(judged.float()) > 0)
        gate = (gates * odds[:, :-1].softmax(1)[data.labels]).sum(1)
        lone = data.by_class((data.shots & ~judged).float()) > 0
        usual = split[(split > 0) & ~lone].mean().nan_to_num() * (not self.named)
        alone = CONSTANTS.named_split if self.named else CONSTANTS.min_split
        split *= ramp(split, *alone).maximum(ramp(usual, *CONSTANTS.min_split_share))
        by_one = ramp(state.surprising[data.noisy].float().mean(), *CONSTANTS.lone_shot_surprise)
        by_one *= ramp(1 - right[data.noisy].mean(), *CONSTANTS.lone_shot_noise) * (not self.named)
        split = torch.where(lone & (data.by_class(judged.float()) > 0), by_one, split)
        by_one = (CONSTANTS.lone_shot_level + centre[1] * values).sigmoid()
        gate = torch.where(lone[data.labels], by_one, gate)
        if state.is_first:  # The other meanings have no means yet.
            kept = 1 - split[candidates.classes] / 2
        else:
            kept = candidates.meant.sigmoid()
            from_means = CONSTANTS.from_means * candidates.meant[:, 0].clamp(-8, 8)
            gate = ((1 - CONSTANTS.from_means / 2) * gate.logit(0.02) + from_means).sigmoid()
        kept[:, 0] = 1 - split[data.labels] * (1 - gate)
        return posterior._replace(
            meant=posterior.meant * kept, unmeant=posterior.meant * (1 - kept)
        )
