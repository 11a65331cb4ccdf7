"""The rounds of `auto`. Each makes two passes over the features, and keeps a few numbers a row."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from weakshot.core.ops.kmeans import kmeans
from weakshot.core.ops.matmul import linear
from weakshot.core.ops.tiles import row_tiles
from weakshot.core.rng import generator
from weakshot.core.scoring.auto.components import (
    Candidates,
    Components,
    Priors,
    Responsibilities,
    principal_axes,
    scatter_by_fold,
    sums_by_fold,
)
from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.evidence.base import Evidence, Round, Sample
from weakshot.core.scoring.auto.noise import NoiseModel, Posterior
from weakshot.core.scoring.auto.rows import NO_CLASS, UNKNOWN, Labelling, Rows

PASSES = 3 + 2 * CONSTANTS.rounds
"""The passes that `fit_auto` makes over all the features, for the progress bar."""


@dataclass(frozen=True)
class Model:
    """What `fit_auto` has learnt, which `apply_auto` needs to judge other rows."""

    first_classes: Components
    """The classes' means in the first round, which trusts the labels."""
    components: Components
    priors: Priors
    sharpness: float
    """The one with which the last round chose its candidates."""
    noise: NoiseModel

    def to(self, device: torch.device) -> "Model":
        return Model(
            self.first_classes.to(device),
            self.components.to(device),
            Priors(*(part.to(device) for part in self.priors)),
            self.sharpness,
            self.noise.to(device),
        )


def fit_auto(
    rows: Rows, width: int, data: Labelling, folds: Tensor, evidence: Sequence[Evidence], seed: int
) -> tuple[Model, Candidates, Posterior]:
    """Fit the model that this package's docstring states.

    All tensors must be on torch's default device, where the work is done.

    Args:
        rows: The unit features [N, width] of the web rows and then the clean ones.
        width: The feature width D.
        data: The rows' labels, and what is known of them.
        folds: From `Labelling.folds`.
        evidence: What else is known. It may be empty.
        seed: Decides the samples. It also seeds torch's global generator.

    Returns:
        The model; each row's candidates, of which the first is its label; and its posterior.
    """
    rng = generator(seed, "samples")
    # The randomised SVD in `principal_axes` draws from the global generator.
    torch.default_generator.manual_seed(seed)
    order = torch.from_numpy(rng.permutation(len(folds))).to(folds.device)
    order = order[~data.silent[order]]
    sampled = torch.zeros_like(data.silent)
    sampled[order[: min(CONSTANTS.max_sample_rows, CONSTANTS.max_sample_values // width)]] = True
    fitted_rows = order[data.noisy[order]][: CONSTANTS.max_fitted_rows]
    (features,) = rows.gather(_chosen, sampled)
    axes, shares, count = _start(rows, data, features, seed)

    # Each fold learns from the sum over all folds minus its own, so no row judges itself.
    (scatter,) = rows.total(partial(scatter_by_fold, axes), folds, (~data.silent).float())
    clean = [part for kind in evidence if (part := kind.clean_components(axes, data.web))]
    clean_sums = torch.cat([torch.zeros(0, len(axes) + 1).double(), *(sums for sums, _ in clean)])
    scatter = scatter.sum(0) - scatter + sum(spread for _, spread in clean)
    count, noise = count + len(clean_sums), None

    for number in range(CONSTANTS.rounds):
        # 1. The means and the metric, from the rows' responsibilities.
        (sums,) = rows.total(partial(sums_by_fold, axes, count), folds, *shares)
        whole = sums.sum(0) + pad(clean_sums, (0, 0, count - len(clean_sums), 0))
        components = Components.fit(axes, whole - sums, scatter)
        masses = shares.masses(data.web, count)
        priors = Priors.of(masses, components.means.mean(0), data.classes, data.other)
        sharpness = noise.sharpness if noise else CONSTANTS.first_sharpness
        if is_last := number == CONSTANTS.rounds - 1:
            sample = Sample(
                features, folds[sampled], Responsibilities(*(x[sampled] for x in shares))
            )
            for kind in evidence:
                components = kind.sharpen(components, sample, data.classes, sharpness)

        # 2. The noise, from each row's cosines to its nearest components.
        compare = partial(components.compare, priors, sharpness)
        candidates = Candidates(*rows.gather(compare, folds, data.labels))
        means = whole[: data.classes, :-1].float()
        noise = noise or NoiseModel(data, means, candidates, len(priors.clusters))
        noise.fit(data, candidates, priors, fitted_rows)

        # 3. The posterior, which gives the next round's responsibilities.
        posterior = noise.posterior(candidates, priors)
        if number == 0:
            surprising = candidates.cosines.argmax(1) > 0
            first = Components(components.whitening, components.means[:, : data.classes].clone())
        state = Round(
            number == 0,
            is_last,
            data,
            candidates,
            priors,
            noise.sharpness,
            surprising,
            posterior.background,
        )
        for kind in evidence:
            posterior = kind.revise(posterior, state)
        if not is_last:
            shares = _shares(posterior, data, candidates, priors, noise.sharpness)
    assert noise is not None
    return Model(first, components, priors, sharpness, noise), candidates, posterior


def apply_auto(
    model: Model, rows: Rows, data: Labelling, folds: Tensor, evidence: Sequence[Evidence]
) -> tuple[Candidates, Posterior]:
    """Repeat the last round of `fit_auto` on another sample of the same set, in one pass.

    The means and the noise are the model's. Each kind of evidence sets its gates by these rows.
    """
    surprising, *parts = rows.gather(partial(_compared, model), folds, data.labels)
    candidates, priors, sharpness = Candidates(*parts), model.priors, model.noise.sharpness
    posterior = model.noise.posterior(candidates, priors)
    state = Round(
        False, True, data, candidates, priors, sharpness, surprising, posterior.background
    )
    for kind in evidence:
        posterior = kind.revise(posterior, state)
    return candidates, posterior


def _compared(model: Model, features: Tensor, folds: Tensor, labels: Tensor) -> list[Tensor]:
    tiles = row_tiles(len(features), model.first_classes.means.shape[1], features.device)
    nearest = [model.first_classes.cosines(features[t], folds[t]).argmax(1) for t in tiles]
    candidates = model.components.compare(model.priors, model.sharpness, features, folds, labels)
    return [torch.cat(nearest) != labels, *candidates]


def _start(
    rows: Rows, data: Labelling, sample: Tensor, seed: int
) -> tuple[Tensor, Responsibilities, int]:
    """Return the PCA axes, first responsibilities and the number of components.

    Each row starts mostly in its labelled class, and a little in its nearest k-means cluster.
    """
    axes = principal_axes(sample)
    wanted = min(
        CONSTANTS.max_clusters, max(CONSTANTS.min_clusters, data.web // CONSTANTS.rows_per_cluster)
    )
    centres = normalize(kmeans(linear(sample, axes), wanted, seed)[1], dim=1) @ axes
    (clusters,) = rows.gather(partial(_nearest, centres), data.labels)
    doubt = torch.where(data.is_other, 1, CONSTANTS.first_doubt)
    components = torch.stack([data.labels, 2 * data.classes + clusters], 1).int()
    shares = Responsibilities(components, torch.stack([1 - doubt, doubt], 1))
    return axes, _as_known(shares, data, 1), 2 * data.classes + len(centres)


def _chosen(features: Tensor, mask: Tensor) -> list[Tensor]:
    return [features[mask]]


def _nearest(centres: Tensor, features: Tensor, _: Tensor) -> list[Tensor]:
    return [linear(features, centres).argmax(1)]


def _shares(
    posterior: Posterior, data: Labelling, candidates: Candidates, priors: Priors, sharpness: float
) -> Responsibilities:
    """Turn a posterior into the next round's responsibilities, [N, 2T + B]."""
    logits = CONSTANTS.cluster_sharpness * sharpness * candidates.cluster_cosines
    clusters = (logits + priors.clusters[candidates.clusters]).softmax(1)
    clusters *= posterior.background[:, None] + CONSTANTS.min_background
    weights = torch.cat([posterior.meant, posterior.unmeant, clusters], 1)
    weights[:, 0] += CONSTANTS.min_labelled * ~data.is_other
    classes, count = candidates.classes, data.classes
    components = torch.cat([classes, classes + count, candidates.clusters + 2 * count], 1)
    return _as_known(Responsibilities(components, weights), data, 2 * classes.shape[1])


def _as_known(shares: Responsibilities, data: Labelling, first_cluster: int) -> Responsibilities:
    """Give verified rows to their classes, and each row but the silent ones a total of 1."""
    components, weights = shares
    outside = (data.known == NO_CLASS) | (
        data.known == (NO_CLASS if data.other is None else data.other)
    )
    inside = (data.known != UNKNOWN) & ~outside
    components[inside, 0], weights[inside] = data.known[inside].int(), 0
    weights[inside, 0], weights[outside, :first_cluster] = 1, 0
    return Responsibilities(components, weights.mul_((~data.silent / weights.sum(1))[:, None]))
