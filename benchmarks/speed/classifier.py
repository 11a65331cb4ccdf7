"""SimTrans's classifier step on made-up photos: as a run takes it, and as a stock loop would."""

from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from weakshot.benchmarks.fixtures import photos
from weakshot.core.models.backbones import Backbone, build_backbone, find_backbone
from weakshot.core.models.classifier import ClassifierHead, Network
from weakshot.core.models.simnet import SimNetHead
from weakshot.core.objectives.base import Batch
from weakshot.core.objectives.classification import Classification
from weakshot.core.ops.pairwise import reference
from weakshot.core.settings import SimNetSettings, TrainSettings
from weakshot.data_pipes.images.normalise import DEFAULT_SHORT_SIDE
from weakshot.data_pipes.loader.streams import Column, Images, Stream, epochs_over
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.settings import AugmentSettings
from weakshot.distributed.runtime.devices import WorkerContext
from weakshot.distributed.settings import EngineSettings
from weakshot.distributed.training.loop import Meter, Trainer, Training

_STEPS = 1000  # Of the schedule. Its warm-up keeps random weights from diverging.


@dataclass(frozen=True)
class Workload:
    """A timm architecture with random weights, its input's side, and the photos to train on."""

    architecture: str
    side: int
    images: Manifest

    @classmethod
    def make(cls, folder: Path, *, quick: bool) -> "Workload":
        photos.write_photos(folder / "photos", [(500, 375, "jpg")] * 32, 64 if quick else 2048)
        images = photos.packed(folder / "photos", folder / "shards", DEFAULT_SHORT_SIDE)
        return cls(*(("test_resnet", 32) if quick else ("resnet50", 224)), images)

    def backbone(self) -> Backbone:
        found = find_backbone(self.architecture, image_size=self.side, pretrained=False)
        return build_backbone(found)

    def objective(self, *, live: bool = False) -> Classification:
        """Build SimTrans's objective. With `live`, SimNet has a backbone to embed each batch."""
        backbone = self.backbone()
        head, width = ClassifierHead(backbone.spec.width, photos.CLASSES), backbone.spec.width
        head.linear.reset_parameters()  # At zero it would pass no gradient back to check.
        simnet = SimNetHead(torch.zeros(width), SimNetSettings().hidden)
        teacher = Network(self.backbone() if live else None, simnet)
        return Classification(Network(backbone, head), TrainSettings(), teacher)

    def training(self, batch_size: int) -> Training:
        """Describe a training run with random loss weights and stored SimNet features."""
        images, rng = self.images, np.random.default_rng(0)
        features = rng.random((len(images), self.backbone().spec.width)).astype(np.float16)
        extras: dict[str, Column] = {
            "weights": rng.random(len(images), np.float32),
            "simnet_features": features,
        }
        inputs = Images(images, AugmentSettings(), 0, "train")
        labels = images.labels(images.classes)
        streams = {"train": Stream(inputs, labels, epochs_over(images, batch_size, 0), extras)}
        return Training(self.objective, streams, _STEPS, "", Path(), EngineSettings(), 0, self.side)


class Stepper:
    """The training loop's own step, with its loader running."""

    def __init__(self, training: Training, worker: WorkerContext, stack: ExitStack) -> None:
        self.trainer = Trainer(training, worker, stack)
        self._numbers = count()
        self.meter = Meter(0)

    def __call__(self) -> None:
        self.trainer.take_step(next(self._numbers) % _STEPS, self.meter)


class StockLoop:
    """timm's models, channels last, under autocast, with fused AdamW and factored pairs.

    It starts from the objective's weights. Its batch is already decoded and on the device.
    """

    def __init__(self, objective: Classification, device: torch.device, *, mixed: bool) -> None:
        backbone, simnet = objective.classifier.backbone, objective.simnet
        assert backbone is not None
        assert simnet is not None
        self.net = _stock(backbone, device)
        self._second = simnet.backbone and _stock(simnet.backbone, device)
        self._head, self._pairs = objective.classifier.head.linear, simnet.head.eval()
        self._mean, self._scale = backbone.mean.to(device), backbone.inverse_std.to(device)
        self._autocast = torch.autocast(device.type, torch.bfloat16, enabled=mixed)
        parameters = [*self.net.parameters(), *self._head.to(device).parameters()]
        self._optimizer = torch.optim.AdamW(parameters, 1e-5, fused=True)
        self._pairs.to(device)

    def __call__(self, batch: Batch) -> None:
        self.loss(batch).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def loss(self, batch: Batch) -> Tensor:
        pixels = (batch.inputs - self._mean) * self._scale
        with torch.no_grad():
            with self._autocast:
                seen = self._second(pixels) if self._second else batch.extras["simnet_features"]
            a, b = self._pairs.factors(seen.float())[0]
            logits = reference.pair_logits(a, b, self._pairs.out.weight[0]) + self._pairs.out.bias
        with self._autocast:
            features = self.net(pixels).float()
        fit = cross_entropy(self._head(features), batch.labels, reduction="none")
        units = normalize(features - features.mean(0), dim=1, eps=1e-6)
        distances = 2 - 2 * units @ units.T
        return (batch.extras["weights"] * fit).mean() + (logits.sigmoid() * distances).mean()


def _stock(backbone: Backbone, device: torch.device) -> nn.Module:
    net = timm.create_model(backbone.spec.architecture, num_classes=0)
    net.load_state_dict(backbone.net.state_dict())
    return net.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
