"""SNAIL (Mishra et al., ICLR 2018): causal convolutions over the shots, then the query's attention.

The convolutions run within each class, so what is learnt on 5 classes serves any number.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from weakshot.core.objectives.base import Batch
from weakshot.core.ops.kmeans import kmeans
from weakshot.jobs.methods.baselines.episodes import few_shot_layout, query_loss, split
from weakshot.jobs.methods.baselines.objective import Adapting, Head, Shape
from weakshot.jobs.methods.baselines.trainer import BaselineTrainer

SHOTS, FILTERS, DILATIONS = 16, 32, (1, 2, 4, 8)
LAYOUT = few_shot_layout(SHOTS, queries=4, tasks=1)


class AttendingHead(Head):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        widths = [shape.width + FILTERS * number for number in range(len(DILATIONS) + 1)]
        self.blocks = nn.ModuleList(nn.Linear(2 * width, 2 * FILTERS) for width in widths[:-1])
        self.key = nn.Linear(widths[-1] - shape.width, shape.width, bias=False)
        nn.init.zeros_(self.key.weight)
        self.scale = nn.Parameter(torch.tensor(10.0))

    def keys(self, shots: Tensor) -> Tensor:
        """[..., SHOTS, D], each from its own shot and the earlier ones, by gated dense blocks."""
        x = shots = normalize(shots, dim=-1)
        for block, dilation in zip(self.blocks, DILATIONS, strict=True):
            earlier = pad(x, (0, 0, dilation, 0))[..., :-dilation, :]
            value, gate = block(torch.cat([earlier, x], dim=-1)).chunk(2, dim=-1)
            x = torch.cat([x, value.tanh() * gate.sigmoid()], dim=-1)
        context = self.key(x[..., shots.shape[-1] :]) / shots.shape[-1] ** 0.5
        return normalize(shots + context, dim=-1)

    def attend(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[Q, D] and [ways, SHOTS, D] -> the log of the attention that each class gets."""
        return (self.scale * keys @ normalize(queries).T).logsumexp(1).T


class SNAIL(Adapting):
    HEAD = AttendingHead

    def loss(self, step: int, batch: Batch, *more: Batch) -> Tensor:
        (support,), (queries,) = split(self.represent(batch.inputs), LAYOUT, SHOTS)
        return query_loss(self.head.attend(queries, self.head.keys(support))[None])


def run(trainer: BaselineTrainer) -> Tensor:
    """A class's shots are the 16 centres of k-means."""
    (start,) = trainer.fit(Adapting, trainer.base)
    (model,) = trainer.fit(SNAIL, trainer.base, start=start, layout=LAYOUT)
    assert isinstance(model.head, AttendingHead)
    x, seed = trainer.represent(model, trainer.train), trainer.config.seed
    centres = (kmeans(x[rows], SHOTS, seed)[1] for rows in trainer.train.class_rows())
    keys = model.head.keys(torch.stack([centre.repeat(SHOTS, 1)[:SHOTS] for centre in centres]))
    parts = trainer.represent(model, trainer.test).split(1024)
    return torch.cat([model.head.attend(queries, keys) for queries in parts])
