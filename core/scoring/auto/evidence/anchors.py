"""Heavy one-way flips, which would otherwise pass for an overlap between two classes.

If 40% of one class is filed under another, the second's mean is a blend that predicts those labels
well, so EM has no reason to leave it. The images nearest to each mean, its *anchors*, give this
away: they are surely of that class, so their labels show its flips.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.evidence.base import Evidence, Round
from weakshot.core.scoring.auto.noise import Posterior


class Anchors(Evidence):
    """Raises the probability of the flips that the anchors show, so that the means can unmix."""

    def revise(self, posterior: Posterior, state: Round) -> Posterior:
        """Move rows to the classes that heavily flip to their label, as far as they look so."""
        data, classes = state.data, state.candidates.classes.long()
        cosines = state.candidates.cosines
        destination, rate = _heavy_flips(classes, cosines, data.noisy, data.classes)
        is_flip = destination[classes] == data.labels[:, None]
        # Where the noise model has found most of a flip, its own rate is the better one.
        masses = (posterior.meant * data.noisy[:, None]).flatten()
        found, sizes = (
            classes.flatten().bincount(weights, data.classes)
            for weights in (masses * is_flip.flatten(), masses)
        )
        rate = rate * (found < rate * sizes / 2)
        flows = rate[classes] * is_flip
        if not flows.any():
            return posterior
        flows[:, 0] = 1 - rate[data.labels]
        sharp = (CONSTANTS.anchor_sharpness * cosines).softmax(1)
        shares = normalize(sharp * flows + 1e-30, p=1, dim=1, eps=0)
        right, rest = posterior.meant[:, :1], posterior.meant[:, 1:]
        moved = (shares[:, 1:] * (right + rest) - rest).relu() * ~data.is_other[:, None]
        kept = (right - moved.sum(1, keepdim=True)).clamp_min(0)
        return posterior._replace(meant=torch.cat([kept, rest + moved], 1))


def _heavy_flips(
    classes: Tensor, cosines: Tensor, pool: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Return each class's usual wrong label [C], and its share of the anchors [C] or else 0."""
    best, at = cosines[pool].max(1)
    nearest, labels = classes[pool].gather(1, at[:, None])[:, 0], classes[pool, 0]
    order = best.argsort(descending=True, stable=True)
    order = order[nearest[order].argsort(stable=True)]
    nearest, labels = nearest[order], labels[order]
    ranks = torch.arange(len(order)) - torch.searchsorted(nearest, nearest)
    is_anchor = ranks < CONSTANTS.anchor_share * nearest.bincount(minlength=count)[nearest]
    nearest, labels = nearest[is_anchor], labels[is_anchor]
    sizes, flipped = nearest.bincount(minlength=count), nearest != labels
    pairs, counts = (nearest[flipped] * count + labels[flipped]).unique(return_counts=True)
    # A count and its label in one number, so that the maximum gives both.
    top = sizes.new_zeros(count).scatter_reduce_(
        0, pairs // count, counts * count + pairs % count, "amax"
    )
    destination, rate = top % count, top // count / sizes.clamp_min(1)
    surely = rate - 2 * (rate * (1 - rate) / sizes.clamp_min(1)).sqrt()
    heavy = (surely > CONSTANTS.heavy_flips) & (sizes >= CONSTANTS.min_anchors)
    # Two folders of one class trade half of their anchors, and must not be split in two.
    mutual = (destination[destination] == torch.arange(count)) & (rate[destination] > rate / 2)
    return destination, rate.clamp_max(CONSTANTS.max_flipped) * (heavy & ~mutual)
