"""A class's graph, from its web images' stored neighbours and its clean images.

Only the clean images change between trials, so the search among the web images is done once.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from weakshot.core.ops.graphs.search import Neighbours, merge, search, search_between
from weakshot.core.ops.tiles import row_tiles

_NEAR_TIE = 1e-3  # A pair's two similarities differ by rounding at most, which is far less.


class Graph(NamedTuple):
    """A symmetric affinity matrix [N, N] without its diagonal, in compressed sparse rows."""

    counts: Tensor
    """[N]: the number of edges in each row."""
    columns: Tensor
    """[edges] in int32, row by row. `weights` is in the same order."""
    weights: Tensor

    @classmethod
    def empty(cls, like: Tensor) -> "Graph":
        """Return a graph with a node for each row of `like`, and no edges."""
        counts = torch.zeros(len(like), dtype=torch.int64, device=like.device)
        return cls(counts, counts[:0].int(), like.new_zeros(0))

    def matrix(self) -> Tensor:
        """Return the graph as a sparse CSR tensor [N, N]."""
        starts = torch.nn.functional.pad(self.counts.cumsum(0), (1, 0)).int()
        with warnings.catch_warnings(action="ignore"):  # Torch calls the layout beta.
            return torch.sparse_csr_tensor(
                starts, self.columns, self.weights, (len(self.counts),) * 2, check_invariants=False
            )


def with_clean(web: Tensor, found: Neighbours, clean: Tensor) -> Neighbours:
    """Extend the web images' neighbour lists to the rows [web; clean], exactly.

    Args:
        web: Unit features [W, D].
        found: The web rows' neighbours among themselves, [W, k].
        clean: Unit features [K, D], which are numbered from W in the result.

    Returns:
        The neighbours [W + K, k] of all the rows.
    """
    k = found.index.shape[1]
    of_web, of_clean = search_between(web, clean, k)
    # Most web images have no clean image nearer than their last neighbour, and keep their list.
    changed = (of_web.similarity[:, 0] > found.similarity[:, -1]).nonzero()[:, 0]
    offered = Neighbours(*(part[changed, : len(clean)] for part in of_web)).shifted(len(web))
    better = merge([Neighbours(*(part[changed] for part in found)), offered], k)
    last = merge([of_clean, search(clean, k).shifted(len(web))], k)
    index, similarity = (torch.cat(parts) for parts in zip(found, last, strict=True))
    index[changed], similarity[changed] = better
    return Neighbours(index, similarity)


def reciprocal_graph(found: Neighbours) -> Graph:
    """a_ij = max(cos, 0) where i and j are each among the other's neighbours (SimNoiPro Eq. 1)."""
    (count, k), floors = found.index.shape, found.similarity[:, -1].contiguous()
    counts, columns, weights = [], [], []
    for rows in row_tiles(count, k * k):
        index, similarity = found.rows(rows)
        # i is in j's list if their similarity beats that list's last entry, its floor. So the
        # list itself is searched only on a near tie, which rounding could tip either way.
        lead = similarity - floors.index_select(0, index.clamp_min(0).flatten()).view_as(index)
        row, position = (lead.abs() <= _NEAR_TIE).nonzero().T
        mutual = lead > 0
        mutual[row, position] = (
            found.index[index[row, position]] == rows.start + row[:, None]
        ).any(1)
        kept = mutual & (similarity > 0)
        counts.append(kept.sum(1))
        columns.append(index[kept])
        weights.append(similarity[kept])
    return Graph(torch.cat(counts), torch.cat(columns), torch.cat(weights))


def block_diagonal(graphs: Sequence[Graph], starts: Sequence[int], total: int) -> Graph:
    """Place each graph at its start among `total` rows. Rows in between have no edges."""
    counts = graphs[0].counts.new_zeros(total)
    for graph, start in zip(graphs, starts, strict=True):
        counts[start : start + len(graph.counts)] = graph.counts
    columns = torch.cat([graph.columns + at for graph, at in zip(graphs, starts, strict=True)])
    return Graph(counts, columns, torch.cat([graph.weights for graph in graphs]))
