"""The geometry of `auto`: each component has a mean, and rows are compared with it by cosine.

The cosine is taken after whitening the variance within classes. Components are numbered [classes;
their other meanings; background clusters; base classes]. A row is only ever compared with
components that were fitted without its fold.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from weakshot.core.ops.matmul import linear
from weakshot.core.ops.tiles import row_tiles
from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.rows import FOLDS

NEVER = -1e4
"""The logit of something impossible. Unlike -inf, it gives no NaN when multiplied by 0."""


class Responsibilities(NamedTuple):
    """EM's soft assignments: the S components that each row is divided among, and its shares.

    Both tensors are [n, S].
    """

    components: Tensor
    weights: Tensor

    def masses(self, rows: int, count: int) -> Tensor:
        """Return the total weight [count] that each component gets from the first `rows` rows."""
        return self.components[:rows].flatten().bincount(self.weights[:rows].flatten(), count)


class Candidates(NamedTuple):
    """The classes and clusters nearest to each row, which is all that later steps know of it.

    A row's first candidate class is always its label.
    """

    classes: Tensor
    """[n, T]: the label, then the T - 1 likeliest other classes."""
    cosines: Tensor
    """[n, T]: the cosine to each candidate, as a soft maximum over it and its other meaning."""
    meant: Tensor
    """[n, T], the log-odds of the candidate against its other meaning."""
    rest: Tensor
    """[n, 3]: the logit of all other classes together, as the factors of 1, s and s².

    This lets the noise model refit the sharpness s without another pass over the features.
    """
    clusters: Tensor
    """[n, B]: the likeliest background clusters. `cluster_cosines` has the same shape."""
    cluster_cosines: Tensor

    def rows(self, rows: Tensor | slice) -> "Candidates":
        return Candidates(*(part[rows] for part in self))


class Priors(NamedTuple):
    """The components' log priors, which are their shares of the web rows."""

    classes: Tensor
    """[C]: each class together with its other meaning."""
    meanings: Tensor
    """[2C]: each intended meaning and then each other meaning, as a share of its class."""
    clusters: Tensor
    """[M - 2C]: each background component, less a penalty if it overlaps a class."""

    @classmethod
    def of(cls, masses: Tensor, means: Tensor, classes: int, other: int | None) -> "Priors":
        """Estimate the priors from each component's mass [M] and unit mean [M, P].

        `other` is the catch-all class, if there is one. Its rows belong to the background.
        """
        # Half a row keeps each log finite. Other meanings get almost none, so they must earn it.
        meanings = masses[: 2 * classes].view(2, classes) + torch.tensor([[0.5], [1e-9]])
        both, clusters = meanings.sum(0), masses[2 * classes :] + 0.5
        shares = (both / both.sum()).log()
        overlaps = means[2 * classes :] @ means[:classes].T
        if other is not None:
            shares[other], overlaps[:, other] = NEVER, 0
        penalties = CONSTANTS.overlap_logits * (overlaps.amax(1) - CONSTANTS.overlap).relu()
        clusters = (clusters / clusters.sum()).log() - penalties
        return cls(shares, (meanings / both).log().flatten(), clusters)


def principal_axes(sample: Tensor) -> Tensor:
    """Return the axes [P, D] that features are projected on, from a sample [n, D].

    Features that are narrow enough already get the identity.
    """
    if sample.shape[1] <= CONSTANTS.width:
        return torch.eye(sample.shape[1])
    # The SVD is randomised, and the CPU's generator gives every device the same axes.
    axes = torch.svd_lowrank(sample.cpu(), min(CONSTANTS.width, len(sample)))[2]
    return axes.T.contiguous().to(sample.device)


def scatter_by_fold(axes: Tensor, features: Tensor, folds: Tensor, weights: Tensor) -> list[Tensor]:
    """Return a chunk's Σ w x xᵀ in each fold, [FOLDS, P, P], where x is a projected row.

    With `axes` [P, D] bound, this is a `Work` for `Rows.total`.
    """
    x = linear(features, axes) * weights.sqrt()[:, None]
    parts = (x[folds == fold].T for fold in range(FOLDS))
    return [torch.stack([linear(part, part) for part in parts]).double()]


def sums_by_fold(
    axes: Tensor, count: int, features: Tensor, folds: Tensor, *shares: Tensor
) -> list[Tensor]:
    """Return a chunk's Σ w x for each fold and component, as [FOLDS, count, P + 1].

    The last column holds Σ w. `shares` are the two tensors of `Responsibilities`. With `axes` and
    `count` bound, this is a `Work` for `Rows.total`.
    """
    x, (components, weights) = pad(linear(features, axes), (0, 1), value=1), shares
    sums = x.new_zeros(FOLDS, count, x.shape[1], dtype=torch.float64)
    for fold in range(FOLDS):
        members = (folds == fold).nonzero()[:, 0]
        for chunk in (members[tile] for tile in row_tiles(len(members), count, x.device)):
            dense = x.new_zeros(len(chunk), count).scatter_add_(
                1, components[chunk].long(), weights[chunk]
            )
            sums[fold] += linear(dense.T, x[chunk].T)
    return [sums]


@dataclass(frozen=True)
class Components:
    """For each fold, a whitening and the components' means, fitted on the other folds."""

    whitening: Tensor
    """[FOLDS, P, D]."""
    means: Tensor
    """[FOLDS, M, P], whitened and of unit length."""

    @classmethod
    def fit(cls, axes: Tensor, sums: Tensor, scatter: Tensor) -> "Components":
        """Fit each fold's whitening and means from the rows that it may learn from.

        Args:
            axes: The projection [P, D].
            sums: Those rows' weighted sums and masses, [FOLDS, M, P + 1].
            scatter: Their Σ x xᵀ, [FOLDS, P, P].
        """
        sums, masses = sums[..., :-1], sums[..., -1:] + 1e-4
        means = sums / masses
        within = (scatter - sums.mT @ means) / masses.sum(1, keepdim=True)
        # The floor serves classes of identical rows, whose variance is rounding error.
        variance = within.diagonal(dim1=1, dim2=2).mean(1).clamp_min(1e-5)[:, None, None]
        identity = torch.eye(len(axes), dtype=within.dtype)
        root = torch.linalg.cholesky(within + CONSTANTS.shrinkage * variance * identity)
        inverse = torch.linalg.solve_triangular(root, identity, upper=False)
        return cls(inverse.float() @ axes, normalize(means @ inverse.mT, dim=2).float())

    def to(self, device: torch.device) -> "Components":
        return Components(self.whitening.to(device), self.means.to(device))

    def cosines(self, features: Tensor, folds: Tensor) -> Tensor:
        """Return the cosines [n, M] of features [n, D] to the means of each row's fold."""
        result = features.new_empty(len(features), self.means.shape[1])
        for fold, (whitening, means) in enumerate(zip(self.whitening, self.means, strict=True)):
            in_fold = folds == fold
            whitened = normalize(linear(features[in_fold], whitening), dim=1)
            result[in_fold] = linear(whitened, means)
        return result

    def compare(
        self, priors: Priors, sharpness: float, features: Tensor, folds: Tensor, labels: Tensor
    ) -> Candidates:
        """Compare features [n, D] with every component, and keep each row's nearest few.

        It works in tiles of rows, because the comparison makes several [n, M] tensors.
        """
        parts = [
            self._compare(priors, sharpness, features[tile], folds[tile], labels[tile])
            for tile in row_tiles(len(features), self.means.shape[1], features.device)
        ]
        return Candidates(*map(torch.cat, zip(*parts, strict=True)))

    def _compare(
        self, priors: Priors, sharpness: float, features: Tensor, folds: Tensor, labels: Tensor
    ) -> Candidates:
        shares, meanings, clusters = priors
        count, labels = len(shares), labels[:, None]
        cosines, of_clusters = self.cosines(features, folds).tensor_split([2 * count], 1)
        meant, unmeant = (sharpness * cosines + meanings).chunk(2, 1)
        both = torch.logaddexp(meant, unmeant)
        logits = (both + shares).scatter_(1, labels, -torch.inf)
        chosen = torch.cat([labels, logits.topk(min(CONSTANTS.candidates, count) - 1).indices], 1)
        rest = _parabola(logits.scatter_(1, chosen, NEVER), both / sharpness, sharpness)
        nearest = (
            (sharpness * of_clusters + clusters)
            .topk(min(CONSTANTS.candidate_clusters, len(clusters)))
            .indices
        )
        return Candidates(
            chosen.int(),
            both.gather(1, chosen) / sharpness,
            meant.gather(1, chosen) - unmeant.gather(1, chosen),
            rest,
            nearest.int(),
            of_clusters.gather(1, nearest),
        )


def _parabola(logits: Tensor, cosines: Tensor, sharpness: float) -> Tensor:
    """Expand log Σ exp(logits) about this sharpness: the factors of 1, s and s²."""
    weights = logits.softmax(1)
    slope = (weights * cosines).sum(1)
    bend = (weights * (cosines - slope[:, None]).square_()).sum(1) / 2
    level = logits.logsumexp(1) - slope * sharpness + bend * sharpness**2
    return torch.stack([level, slope - 2 * bend * sharpness, bend], 1)
