"""Means describe classes, but do not best tell them apart. A logistic probe mends that."""

from dataclasses import replace

from torch import Tensor
from torch.nn.functional import normalize

from weakshot.core.ops.matmul import linear
from weakshot.core.scoring.auto.components import Components
from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.evidence.base import Evidence, Sample
from weakshot.core.scoring.auto.noise import minimise


class Probe(Evidence):
    """Corrects the class means by logistic regression on the sampled rows.

    It acts only in the last round. Any earlier, it would learn the wrong labels too.
    """

    def sharpen(
        self, components: Components, sample: Sample, classes: int, sharpness: float
    ) -> Components:
        """Move each class, with its other meaning, by a probe of these rows in the other folds."""
        features, folds, shares = sample
        if len(features) < CONSTANTS.probe_rows_per_class * classes:
            return components
        # All components past the classes fall into one spare column, which is then dropped.
        columns = shares.components.clamp_max(classes).long()
        targets = features.new_zeros(len(features), classes + 1)
        targets = targets.scatter_add_(1, columns, shares.weights)[:, :classes]
        means = components.means.clone()
        for fold, whitening in enumerate(components.whitening):
            x = normalize(linear(features[folds != fold], whitening))
            wanted = targets[folds != fold]
            logits = sharpness * linear(x, means[fold, :classes]) + (wanted.sum(0) + 0.5).log()
            means[fold, : 2 * classes] += _probe(x, logits, wanted).repeat(2, 1) / sharpness
        return replace(components, means=means)


def _probe(x: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    """The weights [C, P] that best correct `logits` [n, C]."""
    weights = x.new_zeros(logits.shape[1], x.shape[1], requires_grad=True)

    def loss() -> Tensor:
        likelihood = (targets * (logits + linear(x, weights)).log_softmax(1)).sum()
        return weights.square().sum() / (2 * CONSTANTS.probe_variance) - likelihood

    minimise(loss, [weights], CONSTANTS.probe_steps)
    return weights.detach()
