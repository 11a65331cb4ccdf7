"""The main classifier's objective: weighted cross-entropy plus a graph term (SimTrans Eq. 4)."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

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
        size, backbone = len(batch.labels), self.classifier.backbone
        local, limit = world.share(size), (backbone.micro_batch if backbone else None) or size
        pieces = batch.inputs.tensor_split(-(-len(batch.inputs) // limit))

        def fit_of(features: Tensor, first: int) -> Tensor:
            rows = slice(local.start + first, local.start + first + len(features))
            logits, weights = self.classifier.head(features), batch.extras["weights"][rows]
            return weighted_cross_entropy(logits, batch.labels[rows], weights) / size

        if self.simnet is None:
            done, earlier = 0, []
            for piece in pieces[:-1]:
                fit = fit_of(self.classifier.features(piece), done)
                yield Phase("classifier", fit, more=True)
                earlier.append(fit.detach())
                done += len(piece)
            fit = fit_of(self.classifier.features(pieces[-1]), done)
            yield Phase("classifier", fit, {"classification": sum(earlier, fit.detach())})
            return
        # Eq. 3 needs all features at once, so all but the last piece are computed again backwards.
        again = partial(checkpoint, self.classifier.features, use_reentrant=False)
        features = torch.cat([*map(again, pieces[:-1]), self.classifier.features(pieces[-1])])
        fit = fit_of(features, 0)
        similarity = _similarity(self.simnet, batch, pieces, world)
        columns = world.gather(features, size)
        if self.graph.unit_features:
            # On raw features Eq. 3 is least when they all collapse, and AdamW goes straight there.
            columns = torch.nn.functional.normalize(columns - columns.mean(0), dim=1, eps=1e-6)
        graph = graph_regulariser(similarity, columns[local], columns) / size**2
        yield Phase(
            "classifier", fit + self.graph.alpha * graph, {"classification": fit, "graph": graph}
        )


@torch.no_grad()
def _similarity(
    simnet: Network[SimNetHead], batch: Batch, pieces: Sequence[Tensor], world: World
) -> Tensor:
    """Return this rank's rows [m, M] of the batch's similarity matrix S̃."""
    size = len(batch.labels)
    if simnet.backbone is None:
        features = batch.extras["simnet_features"]
    else:
        features = world.gather(torch.cat([*map(simnet.features, pieces)]), size)
    a, b = simnet.head.factors(features)[0]
    return simnet.head.logits(a[world.share(size)], b).sigmoid_()
