"""SimTrans's losses. Each sums over some rows of a batch, so that the ranks' results add up."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, softplus

from weakshot.core.models.simnet import Discriminator, Factors, SimNetHead
from weakshot.core.ops.tiles import sum_over_rows


def weighted_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Eq. 2: Σ_m -w_m log f(x_m)_y, for logits [m, C]."""
    return (weights * cross_entropy(logits, labels, reduction="none")).sum()


def graph_regulariser(similarity: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Eq. 3: Σ_ij s_ij |h_i - h_j|², for s [m, M], rows [m, D] and columns [M, D]."""
    # Distances ignore a shift. Removing the mean keeps the Gram form from cancelling badly.
    centre = columns.detach().mean(0)
    rows, columns = rows - centre, columns - centre
    lengths = rows.square().sum(1, keepdim=True) + columns.square().sum(1)
    return (similarity * (lengths - 2 * rows @ columns.T)).sum()


def relation_loss(head: SimNetHead, factors: Factors, labels: Tensor, local: slice) -> Tensor:
    """Sum the binary cross-entropy of "same class" over pairs (Appendix Eq. 4, second term).

    Args:
        head: Turns factors into logits.
        factors: Those of the whole batch, [M, H] each.
        labels: The batch's classes, [M].
        local: This rank's rows, each of which is paired with all M images.
    """

    def tile(a: Tensor, rows: slice) -> Tensor:
        logits = head.logits(a, factors.b)
        same = (labels[local][rows, None] == labels).to(logits.dtype)
        return binary_cross_entropy_with_logits(logits, same, reduction="sum")

    return sum_over_rows(tile, factors.a[local], len(labels), (factors.b, *head.out.parameters()))


def domain_loss(
    discriminator: Discriminator, factors: Factors, pairs: Tensor, *, is_base: bool
) -> Tensor:
    """Appendix Eq. 3 for one domain, over pairs [P] numbered i × M + j.

    This is the ordinary cross-entropy, since the equation as printed is unbounded below.
    """
    a, b = factors

    def relations(numbers: Tensor) -> Tensor:
        return (a.index_select(0, numbers // len(b)) + b.index_select(0, numbers % len(b))).relu()

    def of_relations(tile: Tensor, rows: slice) -> Tensor:
        logits = discriminator(tile)
        return softplus(-logits if is_base else logits).sum()

    def of_pairs(tile: Tensor, rows: slice) -> Tensor:
        return of_relations(relations(tile), rows)

    if len(pairs) <= len(a):  # Their relations take less room than gradients for a and b would.
        return sum_over_rows(of_relations, relations(pairs), a.shape[1], discriminator.parameters())
    return sum_over_rows(of_pairs, pairs, a.shape[1], (a, b, *discriminator.parameters()))


def class_balance(labels: Tensor, weights: Tensor) -> Tensor:
    """Rescale per-sample weights [N] to mean 1, such that every class has the same total.

    Given all ones, this is the balancing of SimTrans's section 5.7. Given the relevance, it is that
    of SimNoiPro's Eq. 7.
    """
    totals = torch.bincount(labels, weights.double())
    return (weights * len(labels) / (totals.count_nonzero() * totals[labels])).nan_to_num(0)
