"""The main classifier's objective: weighted cross-entropy plus a graph term (SimTrans Eq. 4)."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from weakshot.core.models.classifier import ClassifierHead, Network
from weakshot.core.models.simnet import SimNetHead
from weakshot.core.objectives.base import Batch, Objective, Phase
from weakshot.core.objectives.losses import graph_regulariser, weighted_cross_entropy
from weakshot.core.settings import OptimizerSettings, SimTransSettings
from weakshot.core.world import World


class Classification(Objective):
    """Trains the classifier on the stream `train`, whose extra `weights` weighs each loss.

    With a `simnet`, the graph regulariser (Eq. 3) is added as a mean over pairs, under the settings
    in `graph`. A SimNet that has a backbone sees the augmented views; one without reads the extra
    `simnet_features`.
    """

    def __init__(
        self,
        classifier: Network[ClassifierHead],
        settings: OptimizerSettings,
        simnet: Network[SimNetHead] | None = None,
        graph: SimTransSettings | None = None,
    ) -> None:
        super().__init__()
        self.classifier, self.simnet = classifier, simnet
        self.settings, self.graph = settings, graph or SimTransSettings()

    def optimizers(self) -> dict[str, OptimizerSettings]:
        return {"classifier": self.settings}

    def phases(self, step: int, batches: Mapping[str, Batch], world: World) -> Iterator[Phase]:
        batch = batches["train"]
        size = len(batch.labels)
        local = world.share(size)
        features = self.classifier.features(batch.inputs)
        logits = self.classifier.head(features)
        fit = (
            weighted_cross_entropy(logits, batch.labels[local], batch.extras["weights"][local])
            / size
        )
        if self.simnet is None:
            yield Phase("classifier", fit, {"classification": fit})
            return
        similarity = _similarity(self.simnet, batch, world)
        columns = world.gather(features, size)
        if self.graph.unit_features:
            # On raw features Eq. 3 is least when they all collapse, and AdamW goes straight there.
            columns = torch.nn.functional.normalize(columns - columns.mean(0), dim=1, eps=1e-6)
        graph = graph_regulariser(similarity, columns[local], columns) / size**2
        yield Phase(
            "classifier", fit + self.graph.alpha * graph, {"classification": fit, "graph": graph}
        )


@torch.no_grad()
def _similarity(simnet: Network[SimNetHead], batch: Batch, world: World) -> Tensor:
    """Return this rank's rows [m, M] of the batch's similarity matrix S̃."""
    size = len(batch.labels)
    if simnet.backbone is None:
        features = batch.extras["simnet_features"]
    else:
        features = world.gather(simnet.features(batch.inputs), size)
    a, b = simnet.head.factors(features)[0]
    return simnet.head.logits(a[world.share(size)], b).sigmoid_()
