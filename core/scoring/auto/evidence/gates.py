"""Gates, by which look-alikes and other meanings are found.

A gate keeps a share of each row's probability. It is likely if it keeps more of the verified images
than of the pool.
"""

import torch
from torch import Tensor

from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.rows import Labelling

TINY = 1e-3


def log_likelihood(
    gates: Tensor, right: Tensor, data: Labelling, among: Tensor | bool = True
) -> Tensor:
    """Of the verified rows under each of the gates [N, H], by class: [C, H].

    A shot is a draw from the right rows. A reviewer's verdict is an outcome for a given row.
    """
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
    """Where labels show no noise, little is hidden either."""
    return multiple * (1 - right[data.noisy & ~data.is_other].mean()).nan_to_num() + 0.002
