"""The GCN's losses: Iscen et al.'s binary one, and SimNoiPro's similarity of prototypes."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

from weakshot.core.ops.kmeans import kmeans
from weakshot.core.scoring.relevance.episodes import Episode, Episodes
from weakshot.core.scoring.relevance.gcn import Loss
from weakshot.core.settings import SimNoiProSettings


def binary_loss(batch: Episodes, noisy_weight: float) -> Loss:
    """Eq. 2: -mean_clean log r - λ mean_web log(1 - r)."""
    ones = batch.features.new_ones(len(batch))
    weights = batch.is_web * batch.spread(noisy_weight * ones / batch.web_count)
    weights += batch.is_clean * batch.spread(ones / batch.clean_count)
    signs = torch.where(batch.is_clean, -1, 1).to(weights)
    return lambda logits: (weights * softplus(signs * logits)).sum()


def group_weights(settings: SimNoiProSettings) -> list[float]:
    """α_t from the least relevant group to the most. The largest is `alpha`."""
    rising = [settings.alpha * (t + 1) / settings.groups for t in range(settings.groups)]
    orders = {
        "rising": rising,
        "equal": [settings.alpha] * settings.groups,
        "falling": rising[::-1],
    }
    return orders[settings.alpha_order]


def loss_weights(settings: SimNoiProSettings) -> list[float]:
    """The loss's factor for each group's cosine, and then for that of all web images."""
    sign = 1 if settings.minimise else -1
    return [sign * weight for weight in (*group_weights(settings), settings.beta)]


def similarity_loss(batch: Episodes, settings: SimNoiProSettings, seed: int) -> Loss:
    """Eq. 12-13: -Σ_t α_t cos(p_t, p_clean) - β cos(p_noise, p_clean). An empty group adds 0."""
    weights = batch.features.new_tensor(loss_weights(settings))
    numbers = torch.arange(settings.groups, device=weights.device)
    clusters = None
    if settings.grouping == "kmeans":
        clusters = batch.from_web_values(
            [ranked_clusters(e, settings.groups, seed) for e in batch.episodes]
        )

    def loss(logits: Tensor) -> Tensor:
        relevance = logits.sigmoid() * batch.is_web
        groups = (
            _windows(batch, relevance.detach(), settings.groups) if clusters is None else clusters
        )
        shares = relevance[..., None] * (groups[..., None] == numbers)
        # Eq. 9 and 11 divide these sums by Σ r, which a cosine ignores. [classes, D, T].
        sums = batch.total(batch.features.mT @ shares)
        prototypes = torch.cat([sums, sums.sum(2, keepdim=True)], dim=2).mT.contiguous()
        cosines = (normalize(prototypes, dim=2) * batch.clean_prototype[:, None]).sum(2)
        return (cosines * weights).sum()

    return loss


def _windows(batch: Episodes, relevance: Tensor, count: int) -> Tensor:
    """Eq. 10: which of `count` equal windows between r_min and r_max each row lies in."""
    minimum, greatest = batch.web_range(relevance)
    share = (relevance - minimum) / (greatest - minimum).clamp_min(1e-30)
    return (share * count).clamp_(0, count - 1).long()


def ranked_clusters(episode: Episode, count: int, seed: int) -> Tensor:
    """Return each web row's k-means group (Eq. 9), from 0 to `count` - 1.

    Groups are numbered by rising similarity to the clean prototype.
    """
    members, centres = kmeans(episode.web, count, seed)
    ranks = (normalize(centres, dim=1) @ episode.clean_prototype).argsort().argsort()
    return ranks[members] + count - len(centres)
