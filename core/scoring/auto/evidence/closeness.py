"""Graph relevance: how much more a web image resembles its class's shots than its class's pool."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from weakshot.core.ops.graphs.search import Neighbours, search_between
from weakshot.core.ops.tiles import row_tiles
from weakshot.core.scoring.auto.constants import CONSTANTS


def closeness(web: Tensor, neighbours: Neighbours, clean: Tensor, verified: Tensor) -> Tensor:
    """Measure how much nearer each row of one class lies to its shots than to its pool.

    Features are first smoothed over their neighbours. Shots link to web images and never the
    reverse, and no row is compared with itself, so a shot's value is what a right web image would
    get.

    Args:
        web: The class's web features [W, D], of unit length.
        neighbours: Their neighbours among themselves.
        clean: The class's clean features [K, D]. K may be 0.
        verified: A mask [W] of the web rows that count as shots too.

    Returns:
        [W + K] for the rows [web; clean], with mean 0 over the web rows. A lone shot gets NaN.
    """
    count = len(web)
    k = max(
        1,
        min(CONSTANTS.neighbours, count // CONSTANTS.rows_per_neighbour, neighbours.index.shape[1]),
    )
    lists = [neighbours, search_between(clean, web, k)[0]]
    index = torch.cat([found.index[:, :k] for found in lists]).clamp_min(0)
    weights = normalize(torch.cat([found.similarity[:, :k] for found in lists]).clamp_min(0), 1, 1)
    smooth = web.new_empty(len(index), web.shape[1])
    # A large class goes a few columns at a time, so that it is held only twice.
    for columns in row_tiles(web.shape[1], len(index) // 4, web.device):
        block = rows = torch.cat([web[:, columns], clean[:, columns]])
        for _ in range(CONSTANTS.hops):
            around = embedding_bag(index, block[:count], mode="sum", per_sample_weights=weights)
            block = around.lerp_(rows, 1 - CONSTANTS.spread)
        smooth[:, columns] = block
    smooth = normalize(smooth, dim=1, out=smooth)
    is_shot = torch.cat([verified, verified.new_ones(len(clean))])

    # The mean cosine to the members. A member's own cosine, which is 1, is taken out.
    def to_others(members: Tensor | slice) -> Tensor:
        is_member = torch.zeros_like(smooth[:, 0])
        is_member[members] = 1
        return (smooth @ smooth[members].sum(0) - is_member) / (is_member.sum() - is_member)

    to_shots = to_others(is_shot).nan_to_num(torch.nan, torch.nan, torch.nan)
    values = to_shots - to_others(slice(count))
    return values - values[:count].nanmean()
