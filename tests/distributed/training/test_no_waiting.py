"""A training step must queue its work and go on, or a GPU would idle behind the host."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

from weakshot.core.models.backbones import build_backbone, find_backbone
from weakshot.core.models.classifier import ClassifierHead, Network
from weakshot.core.models.simnet import SimNetHead
from weakshot.core.objectives.classification import Classification
from weakshot.core.objectives.similarity import Similarity
from weakshot.core.settings import SimNetSettings, TrainSettings
from weakshot.core.world import World
from weakshot.data_pipes.loader.samplers import Epochs
from weakshot.data_pipes.loader.streams import Stream
from weakshot.distributed.runtime.devices import WorkerContext
from weakshot.distributed.settings import EngineSettings
from weakshot.distributed.training.loop import Meter, Trainer, Training

pytestmark = pytest.mark.cuda


def classification():
    backbone = build_backbone(find_backbone("test_resnet", image_size=32, pretrained=False))
    classifier = Network(backbone, ClassifierHead(backbone.spec.width, 4))
    return Classification(classifier, TrainSettings(), Network(None, SimNetHead(torch.zeros(6), 8)))


def similarity():
    settings = SimNetSettings(hidden=8, adversarial_pairs=30)
    return Similarity(Network(None, SimNetHead(torch.zeros(6), 8)), settings, 0)


@pytest.fixture(params=[classification, similarity])
def step(request, cuda, tmp_path):
    """The third step, since the first ones tune kernels."""
    rng, labels, sampler = np.random.default_rng(0), np.arange(40) % 4, Epochs(40, 20, 0)
    features = rng.normal(size=(40, 6)).astype(np.float16)
    streams = dict.fromkeys(("base", "novel"), Stream(features, labels, sampler))
    if request.param is classification:
        extras = {"weights": np.ones(40, np.float32), "simnet_features": features}
        pixels = rng.integers(0, 256, (40, 3, 32, 32), np.uint8)
        streams = {"train": Stream(pixels, labels, sampler, extras)}
    training = Training(request.param, streams, 3, "", tmp_path, EngineSettings())
    with ExitStack() as stack:
        trainer = Trainer(training, WorkerContext(World(device=cuda.device)), stack)
        for number in range(2):
            trainer.take_step(number, Meter(0))
        yield lambda: trainer.take_step(2, Meter(0))


def test_a_step_never_makes_the_host_wait(step, cuda):
    with cuda.no_waiting():
        step()
    with pytest.raises(RuntimeError, match="synchronizing"), cuda.no_waiting():
        torch.ones(1, device="cuda").item()
