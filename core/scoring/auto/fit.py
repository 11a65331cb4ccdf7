"""The rounds of `auto`. Each makes two passes over the features, and keeps a few numbers a row."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from weakshot.core.ops.kmeans import kmeans
from weakshot.core.ops.matmul import linear
from weakshot.core.rng import generator
from weakshot.core.scoring.auto import hidden
from weakshot.core.scoring.auto.boundaries import sharpened
from weakshot.core.scoring.auto.components import (
    Components,
    Evidence,
    Priors,
    Shares,
    principal_axes,
    scatter_by_fold,
    sums_by_fold,
)
from weakshot.core.scoring.auto.noise import NoiseModel, Posterior
from weakshot.core.scoring.auto.rows import NO_CLASS, UNKNOWN, Base, Labelling, Rows

ROUNDS = 4
"""More would shrink each class onto its most typical images."""
PASSES = 3 + 2 * ROUNDS
ROWS_PER_CLUSTER, MIN_CLUSTERS, MAX_CLUSTERS = 40, 4, 512
SAMPLE_VALUES, MAX_SAMPLE_ROWS, MAX_FITTED_ROWS = 1 << 26, 20_000, 200_000
BASE_WEIGHT = 0.5
_FIRST_SHARPNESS, _FIRST_DOUBT = 15.0, 0.1
_CLUSTER_SHARPNESS = 3  # Softly assigned clusters would merge.
_MIN_BACKGROUND, _MIN_OWN = 0.03, 0.02  # So that no component is ever left without rows.


def judge(
    rows: Rows, width: int, data: Labelling, closeness: Tensor, base: Base | None, seed: int
) -> tuple[Tensor, Posterior]:
    """Each row's candidate classes [N, T], and what it is. `closeness` is NaN without shots."""
    folds, rng = data.folds(generator(seed, "folds")), generator(seed, "samples")
    torch.default_generator.manual_seed(seed)
    order = torch.from_numpy(rng.permutation(len(folds)))
    order = order[~data.silent[order]]
    sampled = torch.zeros_like(data.silent)
    sampled[order[: min(MAX_SAMPLE_ROWS, SAMPLE_VALUES // width)]] = True
    (sample,) = rows.gather(_chosen, sampled)
    axes, shares, count = _start(rows, data, sample, seed)
    (scatter,) = rows.total(partial(scatter_by_fold, axes), folds, (~data.silent).float())
    base_sums, base_scatter = _base_statistics(base, axes, data.web)
    scatter, noise = scatter.sum(0) - scatter + base_scatter, None
    count += len(base_sums)
    for turn in range(ROUNDS):
        (sums,) = rows.total(partial(sums_by_fold, axes, count), folds, *shares)
        whole = sums.sum(0) + pad(base_sums, (0, 0, count - len(base_sums), 0))
        components = Components.fit(axes, whole - sums, scatter)
        masses = shares.masses(data.web, count)
        priors = Priors.of(masses, components.means.mean(0), data.classes, data.other)
        sharpness = noise.sharpness if noise else _FIRST_SHARPNESS
        if last := turn == ROUNDS - 1:  # Any earlier, a probe would learn the wrong labels too.
            own = Shares(*(part[sampled] for part in shares))
            components = sharpened(components, data.classes, sharpness, sample, folds[sampled], own)
        weigh = partial(components.evidence, priors, sharpness)
        evidence = Evidence(*rows.gather(weigh, folds, data.labels))
        means = whole[: data.classes, :-1].float()
        noise = noise or NoiseModel(data, means, evidence, len(priors.clusters))
        noise.fit(data, evidence, priors, order[data.noisy[order]][:MAX_FITTED_ROWS])
        found = noise.posterior(evidence, priors)
        found = hidden.without_other_meanings(found, data, evidence, closeness, first=not turn)
        found = hidden.without_look_alikes(
            found, data, evidence, priors, noise.sharpness, closeness
        )
        if not last:
            shares = _shares(found, data, evidence, priors, noise.sharpness)
    return evidence.classes, found


def _start(rows: Rows, data: Labelling, sample: Tensor, seed: int) -> tuple[Tensor, Shares, int]:
    """The axes, shares that mostly trust the labels, and the components that they run over."""
    axes = principal_axes(sample)
    wanted = min(MAX_CLUSTERS, max(MIN_CLUSTERS, data.web // ROWS_PER_CLUSTER))
    centres = normalize(kmeans(linear(sample, axes), wanted, seed)[1], dim=1) @ axes
    (clusters,) = rows.gather(partial(_nearest, centres), data.labels)
    doubt = torch.where(data.is_other, 1, _FIRST_DOUBT)
    components = torch.stack([data.labels, 2 * data.classes + clusters], 1).int()
    shares = Shares(components, torch.stack([1 - doubt, doubt], 1))
    return axes, _as_known(shares, data, 1), 2 * data.classes + len(centres)


def _chosen(features: Tensor, mask: Tensor) -> list[Tensor]:
    return [features[mask]]


def _nearest(centres: Tensor, features: Tensor, _: Tensor) -> list[Tensor]:
    return [linear(features, centres.to(features)).argmax(1)]


def _base_statistics(base: Base | None, axes: Tensor, web: int) -> tuple[Tensor, Tensor | int]:
    """Base classes lend their spread to the metric, and their means to the background."""
    if base is None:
        return torch.zeros(0, len(axes) + 1).double(), 0
    weights = torch.full(base.labels.shape, BASE_WEIGHT * min(1, web / len(base.labels)))
    weights *= base.foreign[base.labels]
    folds, add = torch.zeros_like(base.labels), partial(sums_by_fold, axes, len(base.foreign))
    (sums,) = base.rows.total(add, folds, base.labels[:, None], weights[:, None])
    return sums[0, base.foreign], base.rows.total(partial(scatter_by_fold, axes), folds, weights)[
        0
    ][0]


def _shares(
    found: Posterior, data: Labelling, evidence: Evidence, priors: Priors, sharpness: float
) -> Shares:
    logits = _CLUSTER_SHARPNESS * sharpness * evidence.cluster_cosines
    clusters = (logits + priors.clusters[evidence.clusters]).softmax(1)
    clusters *= found.background[:, None] + _MIN_BACKGROUND
    weights = torch.cat([found.meant, found.unmeant, clusters], 1)
    weights[:, 0] += _MIN_OWN * ~data.is_other
    classes, count = evidence.classes, data.classes
    components = torch.cat([classes, classes + count, evidence.clusters + 2 * count], 1)
    return _as_known(Shares(components, weights), data, 2 * classes.shape[1])


def _as_known(shares: Shares, data: Labelling, first_cluster: int) -> Shares:
    """Give verified rows to their classes, and each row but the silent ones a total of 1."""
    components, weights = shares
    outside = (data.known == NO_CLASS) | (
        data.known == (NO_CLASS if data.other is None else data.other)
    )
    inside = (data.known != UNKNOWN) & ~outside
    components[inside, 0], weights[inside] = data.known[inside].int(), 0
    weights[inside, 0], weights[outside, :first_cluster] = 1, 0
    return Shares(components, weights.mul_((~data.silent / weights.sum(1))[:, None]))
