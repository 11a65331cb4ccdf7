"""The GCN for one class, in plain autograd. The fast ones are tested and timed against it."""

import warnings

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, logsigmoid

from weakshot.core.relevance.gcn import Draws, learning_rate
from weakshot.core.relevance.losses import group_weights
from weakshot.core.relevance.scorers import Options


def normalised_affinity(index: Tensor, similarity: Tensor) -> Tensor:
    """Ã as a sparse matrix, from each row's directed neighbours [N, k]."""
    count = len(index)
    rows = torch.arange(count, device=index.device)
    forward, backward = rows[:, None] * count + index, index * count + rows[:, None]
    kept = torch.isin(backward, forward) & (similarity > 0)
    sources = torch.cat([rows[:, None].expand_as(index)[kept], rows])
    weights = torch.cat([similarity[kept], similarity.new_ones(count)])
    weights /= weights.new_zeros(count).index_add(0, sources, weights)[sources]
    places = torch.stack([sources, torch.cat([index[kept], rows])])
    # CSR trains about a third faster than COO does.
    matrix = torch.sparse_coo_tensor(places, weights, (count, count), check_invariants=False)
    with warnings.catch_warnings(action="ignore"):  # Torch calls the layout beta.
        return matrix.to_sparse_csr()


def relevance(
    v: Tensor,
    web: int,
    affinity: Tensor,
    method: str,
    options: Options,
    clusters: Tensor | None = None,
) -> Tensor:
    """The raw relevance of the first `web` rows of v [N, D]. The other rows are clean."""
    draws = Draws(options.seed, torch.arange(len(v), device=v.device), v)
    first, first_bias, second, second_bias = parameters = [
        p.requires_grad_() for p in draws.parameters()
    ]
    optimizer = torch.optim.Adam(parameters, weight_decay=options.relevance.weight_decay)

    def logits(dropout: Tensor | float) -> Tensor:
        hidden = (torch.sparse.mm(affinity, v @ first) + first_bias).relu() * dropout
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
        edges = torch.linspace(r.min().item(), r.max().item(), settings.groups + 1, dtype=r.dtype)
        groups = torch.bucketize(r.detach(), edges[1:-1].to(r.device), right=True)
    shares = torch.stack([r * (groups == t) for t in range(settings.groups)] + [r])
    weights = r.new_tensor([*group_weights(settings), settings.beta])
    filled = shares.sum(1) > 0
    prototypes = shares[filled] @ v / shares[filled].sum(1, keepdim=True)
    total = (weights[filled] * cosine_similarity(prototypes, clean[None])).sum()
    return total if settings.minimise else -total
