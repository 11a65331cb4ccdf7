"""Graph relevance: how much more a web image resembles its class's shots than its class's pool."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from weakshot.core.ops.graphs.search import Neighbours, search_between
from weakshot.core.scoring.auto.constants import CONSTANTS


def closeness(web: Tensor, neighbours: Neighbours, clean: Tensor, verified: Tensor) -> Tensor:
    """A value for the rows [web; clean] of one class. `verified` [web] marks more shots.

    Shots link to web images and never the reverse, and each is compared with the others only. So
    a shot's value is what a right web image would get. That of a lone shot is NaN.
    """
    count = len(web)
    k = max(
        1,
        min(CONSTANTS.neighbours, count // CONSTANTS.rows_per_neighbour, neighbours.index.shape[1]),
    )
    lists = [neighbours, search_between(clean, web, k)[0]]
    index = torch.cat([found.index[:, :k] for found in lists]).clamp_min(0)
    weights = normalize(torch.cat([found.similarity[:, :k] for found in lists]).clamp_min(0), 1, 1)
    smooth = rows = torch.cat([web, clean])
    for _ in range(CONSTANTS.hops):
        around = embedding_bag(index, smooth[:count], mode="sum", per_sample_weights=weights)
        smooth = around.lerp_(rows, 1 - CONSTANTS.spread)
    smooth = normalize(smooth, dim=1, out=smooth)
    is_shot = torch.cat([verified, verified.new_ones(len(clean))])

    def to_others(members: Tensor | slice) -> Tensor:
        is_member = torch.zeros_like(smooth[:, 0])
        is_member[members] = 1
        return (smooth @ smooth[members].sum(0) - is_member) / (is_member.sum() - is_member)

    to_shots = to_others(is_shot).nan_to_num(torch.nan, torch.nan, torch.nan)
    values = to_shots - to_others(slice(count))
    return values - values[:count].nanmean()
