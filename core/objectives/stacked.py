"""Many cosine classifiers that learn from the same batches, each under its own weights."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from weakshot.core.models.classifier import ClassifierHead, Network, UnitFeatures
from weakshot.core.objectives.base import Batch, Objective, Phase
from weakshot.core.ops.matmul import linear
from weakshot.core.settings import OptimizerSettings
from weakshot.core.world import World


class StackedHead(nn.Module):
    """S cosine heads (SimNoiPro Eq. 7) as one layer, with weights [C, S, D]."""

    def __init__(self, classes: int, count: int, centre: Tensor) -> None:
        super().__init__()
        self.unit = UnitFeatures(centre)
        self.weight = nn.Parameter(torch.zeros(classes, count, len(centre)))

    def forward(self, features: Tensor) -> Tensor:
        """Map features [B, D] to logits [B, C, S]."""
        weight = ClassifierHead.COSINE_SCALE * normalize(self.weight, dim=2)
        return linear(self.unit(features), weight.flatten(0, 1)).unflatten(1, (len(weight), -1))

    @torch.no_grad()
    def start_from_prototypes(self, chunks: Iterable[tuple[Tensor, Tensor, Tensor]]) -> None:
        """As a `ClassifierHead` does, from features [n, D], labels [n] and weights [n, S]."""
        for features, labels, weights in chunks:
            for label in labels.unique().tolist():
                self.weight[label] += weights[labels == label].T @ self.unit(
                    features[labels == label]
                )
        self.weight.copy_(normalize(self.weight, dim=2))


class StackedClassification(Objective):
    """Trains a `StackedHead` on the stream `train`, whose extra `weights` is [M, S].

    The optimisers work element by element, so each head learns just as it would alone.
    """

    def __init__(self, head: StackedHead, settings: OptimizerSettings, in_bfloat16: bool) -> None:
        super().__init__()
        self.classifier, self.settings = Network(None, head), settings
        self.in_bfloat16 = in_bfloat16

    def optimizers(self) -> dict[str, OptimizerSettings]:
        return {"classifier": self.settings}

    def phases(self, step: int, batches: Mapping[str, Batch], world: World) -> Iterator[Phase]:
        batch, head = batches["train"], self.classifier.head
        x = ClassifierHead.COSINE_SCALE * head.unit(batch.inputs)
        weights = batch.extras["weights"] / len(x)
        loss = _Loss.apply(head.weight, x, batch.labels, weights, self.in_bfloat16)
        yield Phase("classifier", loss, {"classification": loss / weights.shape[1]})


class _Loss(torch.autograd.Function):
    """The heads' weighted cross-entropy. Autograd would pass over the weights thrice as often."""

    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        x: Tensor,
        labels: Tensor,
        weights: Tensor,
        in_bfloat16: bool,
    ) -> Tensor:
        classes, count, _ = weight.shape
        inverse = 1 / torch.linalg.vector_norm(weight, dim=2).clamp_min_(1e-12)
        logits = linear(x, weight.flatten(0, 1), in_bfloat16=in_bfloat16).view(-1, classes, count)
        # The cosines bound the logits, so this softmax need not subtract their maximum.
        slopes = logits.mul_(inverse).exp()
        totals, labelled = slopes.sum(1), (torch.arange(len(x), device=x.device), labels)
        loss = (weights * (totals.log() - logits[labelled])).sum()
        slopes.mul_((weights / totals)[:, None])[labelled] -= weights
        # Scaling a head's weights changes nothing, so the gradient loses its part along them.
        along = logits.mul_(slopes).sum(0) * inverse
        gradient = linear(slopes.flatten(1).T, x.T, in_bfloat16=in_bfloat16).view_as(weight)
        ctx.save_for_backward(gradient.addcmul_(weight, -along[..., None]).mul_(inverse[..., None]))
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0].mul_(grad), None, None, None, None
