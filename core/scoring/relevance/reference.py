"""The GCN for one class, in plain autograd. The fast ones are tested and timed against it."""

import warnings

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, logsigmoid

from weakshot.core.ops.transfer import to_device
from weakshot.core.scoring.relevance.gcn import Draws, learning_rate
from weakshot.core.scoring.relevance.losses import group_weights
from weakshot.core.scoring.relevance.scorers import Options


def normalised_affinity(index: Tensor, similarity: Tensor) -> Tensor:
    """Ã as a sparse matrix, from each row's directed neighbours [N, k]."""
    count = len(index)
    rows = torch.arange(count, device=index.device)
    forward, backward = rows[:, None] * count + index, index * count + rows[:, None]
    kept = torch.isin(backward, forward) & (similarity > 0)
    sources = torch.cat([rows[:, None].expand_as(index)[kept], rows])
    weights = torch.cat([similarity[kept], similarity.new_ones(count)])
    weights /= weights.new_zeros(count).index_add(0, sources, weights)[sources]
    positions = torch.stack([sources, torch.cat([index[kept], rows])])
    # CSR trains about a third faster than COO does.
    matrix = torch.sparse_coo_tensor(positions, weights, (count, count), check_invariants=False)
    with warnings.catch_warnings(action="ignore"):  # Torch calls the layout beta.
        return matrix.to_sparse_csr()


def relevance(
    v: Tensor,
    web: int,
    affinity: Tensor,
    method: str,
    options: Options,
    clusters: Tensor | None = None,
    *,
    once: bool = False,
) -> Tensor:
    """Train the GCN on one class, and return its web rows' relevance without rescaling.

    Args:
        v: Unit features [N, D], the web rows first and then the clean ones.
        web: The number of web rows.
        affinity: Ã [N, N], from `normalised_affinity`.
        method: "simnoipro" for Eq. 12-13. Any other name takes the binary loss of Eq. 2.
        options: The settings and the seed.
        clusters: A fixed group for each web row. None uses windows of relevance.
        once: Compute ÃV before the steps. The authors apply Ã to VΘ1 in each step.
    """
    smoothed = torch.sparse.mm(affinity, v) if once else v
    draws = Draws(options.seed, torch.arange(len(v), device=v.device), v)
    first, first_bias, second, second_bias = parameters = [
        p.requires_grad_() for p in draws.parameters()
    ]
    optimizer = torch.optim.Adam(parameters, weight_decay=options.relevance.weight_decay)

    def logits(dropout: Tensor | float) -> Tensor:
        hidden = smoothed @ first if once else torch.sparse.mm(affinity, v @ first)
        hidden = (hidden + first_bias).relu() * dropout
        return torch.sparse.mm(affinity, hidden @ second[:, None])[:, 0] + second_bias

    for step in range(options.relevance.steps):
        optimizer.param_groups[0]["lr"] = learning_rate(step, options.relevance)
        z = logits(draws.dropout(step))
        if method == "simnoipro":
            loss = _similarity_loss(z[:web].sigmoid(), v[:web], v[web:].mean(0), options, clusters)
        else:
            noisy_weight = options.relevance.noisy_weight
            loss = -logsigmoid(z[web:]).mean() - noisy_weight * logsigmoid(-z[:web]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return logits(1).detach().sigmoid()[:web]


def _similarity_loss(
    r: Tensor, v: Tensor, clean: Tensor, options: Options, groups: Tensor | None
) -> Tensor:
    settings = options.simnoipro
    if groups is None:
        (minimum, greatest), count = r.detach().aminmax(), settings.groups
        inner = torch.arange(1, count, dtype=r.dtype, device=r.device) / count
        groups = torch.bucketize(r.detach(), minimum + inner * (greatest - minimum), right=True)
    shares = torch.stack([r * (groups == t) for t in range(settings.groups)] + [r])
    totals = shares.sum(1, keepdim=True)
    # An empty group's prototype is zero, and so is its cosine.
    cosines = cosine_similarity(shares @ v / torch.where(totals > 0, totals, 1), clean[None])
    total = (
        to_device(np.array([*group_weights(settings), settings.beta]), r.device) * cosines
    ).sum()
    return total if settings.minimise else -total
