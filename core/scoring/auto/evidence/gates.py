"""Gates, by which look-alikes and other meanings are found.

A gate gives each row a factor from 0 to 1, which is the share that it keeps of the row's
probability of being right. The data favour a gate that keeps more of the verified images than of
the class's web images as a whole.
"""

import torch
from torch import Tensor

from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.rows import Labelling

TINY = 1e-3
"""A floor for denominators, so that an empty or constant class gives no NaN."""


def log_likelihood(
    gates: Tensor, right: Tensor, data: Labelling, among: Tensor | bool = True
) -> Tensor:
    """Return the log-likelihood [C, H] of each class's verified rows under each of H gates.

    A shot is modelled as a draw from the right rows. A reviewer's verdict is modelled as an outcome
    for a given row.

    Args:
        gates: What each gate keeps of each row, [N, H].
        right: Each row's probability of being right before any gate, [N].
        data: Says which rows are shots, and which were reviewed.
        among: A mask [N] of the verified rows that count. By default all do.
    """
    # Gates are kept away from 0 and 1, so that no single verified row can rule one out.
    gates, right = 0.02 + 0.96 * gates, right[:, None]
    weights = (right + CONSTANTS.pool_doubt) * data.noisy[:, None]
    kept = (data.by_class(weights * gates) + TINY) / (data.by_class(weights) + TINY)
    rows = ((data.shots | data.reviewed) & among).nonzero()[:, 0]
    gates, right, labels = gates[rows], right[rows], data.labels[rows]
    confirmed = (data.known[rows] == labels)[:, None]
    verdicts = torch.where(confirmed, right * gates.log(), (1 - right * gates).log())
    terms = torch.where(data.is_web[rows, None], verdicts, (gates / kept[labels]).log())
    return torch.zeros_like(kept).index_add(0, labels, terms)


def expected_share(multiple: float, right: Tensor, data: Labelling) -> Tensor:
    """Return the prior share of hidden noise, as a `multiple` of the noise that labels show.

    A small floor keeps it positive for a set that looks clean.
    """
    return multiple * (1 - right[data.noisy & ~data.is_other].mean()).nan_to_num() + 0.002


def ramp(values: Tensor, low: float, high: float) -> Tensor:
    """Rise in a straight line from 0 at `low` to 1 at `high`, so that no verdict jumps."""
    return ((values - low) / (high - low)).clamp(0, 1)
