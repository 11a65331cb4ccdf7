"""The geometry: a mean for each component, compared by cosine where classes are round.

Components are numbered [classes; their other meanings; background clusters; base classes]. A row
is only ever compared with components that were fitted without its fold.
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


class Responsibilities(NamedTuple):
    """How each row is divided among a few components: both [n, S]."""

    components: Tensor
    weights: Tensor

    def masses(self, rows: int, count: int) -> Tensor:
        """What each of `count` components gets of the first rows."""
        return self.components[:rows].flatten().bincount(self.weights[:rows].flatten(), count)


class Candidates(NamedTuple):
    """All that later steps know of a row. Its first candidate is its label."""

    classes: Tensor
    """[n, T]."""
    cosines: Tensor
    """[n, T], to each candidate and its other meaning together."""
    meant: Tensor
    """[n, T], the log-odds of the candidate against its other meaning."""
    rest: Tensor
    """[n, 3], the logit of all other classes together, as a parabola in the sharpness."""
    clusters: Tensor
    """[n, B]."""
    cluster_cosines: Tensor

    def rows(self, rows: Tensor | slice) -> "Candidates":
        return Candidates(*(part[rows] for part in self))


class Priors(NamedTuple):
    """Log shares of the web rows."""

    classes: Tensor
    """[C], with their other meanings."""
    meanings: Tensor
    """[2C], each within its class."""
    clusters: Tensor

    @classmethod
    def of(cls, masses: Tensor, means: Tensor, classes: int, other: int | None) -> "Priors":
        """From each component's mass [M] and unit mean [M, P]."""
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
    """[P, D]."""
    if sample.shape[1] <= CONSTANTS.width:
        return torch.eye(sample.shape[1])
    return torch.svd_lowrank(sample, min(CONSTANTS.width, len(sample)))[2].T.contiguous()


def scatter_by_fold(axes: Tensor, features: Tensor, folds: Tensor, weights: Tensor) -> list[Tensor]:
    """Σ w x xᵀ: [FOLDS, P, P]."""
    x = linear(features, axes.to(features)) * weights.sqrt()[:, None]
    parts = (x[folds == fold].T for fold in range(FOLDS))
    return [torch.stack([linear(part, part) for part in parts]).double()]


def sums_by_fold(
    axes: Tensor, count: int, features: Tensor, folds: Tensor, *shares: Tensor
) -> list[Tensor]:
    """Each component's Σ w x, and then Σ w as a last column: [FOLDS, count, P + 1]."""
    x, (components, weights) = pad(linear(features, axes.to(features)), (0, 1), value=1), shares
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
    whitening: Tensor
    """[FOLDS, P, D]."""
    means: Tensor
    """[FOLDS, M, P], whitened and of unit length."""

    @classmethod
    def fit(cls, axes: Tensor, sums: Tensor, scatter: Tensor) -> "Components":
        """From the sums and the scatter of the rows that each fold may learn from."""
        sums, masses = sums[..., :-1], sums[..., -1:] + 1e-4
        means = sums / masses
        within = (scatter - sums.mT @ means) / masses.sum(1, keepdim=True)
        # The floor serves classes of identical rows, whose variance is rounding error.
        variance = within.diagonal(dim1=1, dim2=2).mean(1).clamp_min(1e-5)[:, None, None]
        identity = torch.eye(len(axes), dtype=within.dtype)
        root = torch.linalg.cholesky(within + CONSTANTS.shrinkage * variance * identity)
        inverse = torch.linalg.solve_triangular(root, identity, upper=False)
        return cls(inverse.float() @ axes, normalize(means @ inverse.mT, dim=2).float())

    def cosines(self, features: Tensor, folds: Tensor) -> Tensor:
        """[n, M]."""
        result = features.new_empty(len(features), self.means.shape[1])
        for fold, (whitening, means) in enumerate(zip(self.whitening, self.means, strict=True)):
            in_fold = folds == fold
            whitened = normalize(linear(features[in_fold], whitening.to(features)), dim=1)
            result[in_fold] = linear(whitened, means.to(features))
        return result

    def compare(
        self, priors: Priors, sharpness: float, features: Tensor, folds: Tensor, labels: Tensor
    ) -> Candidates:
        """In tiles, since each row is first compared with all M components, several times over."""
        near = Components(self.whitening.to(features), self.means.to(features))
        priors = Priors(*(part.to(features) for part in priors))
        parts = [
            near._compare(priors, sharpness, features[tile], folds[tile], labels[tile])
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
