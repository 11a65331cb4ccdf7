import numpy as np
import pytest
import torch

from weakshot.core.classifier import ClassifierHead, Network
from weakshot.core.errors import UsageError
from weakshot.core.objectives.classification import Classification
from weakshot.core.peers import Peers
from weakshot.core.settings import TrainSettings
from weakshot.data_pipes.loader import Stream
from weakshot.data_pipes.samplers import Epochs
from weakshot.data_pipes.weights import load_head
from weakshot.distributed.loop import Training, rate_at, train
from weakshot.distributed.place import Place
from weakshot.distributed.settings import EngineSettings

FEATURES = np.random.default_rng(0).normal(size=(50, 6)).astype(np.float32)
LABELS = FEATURES[:, :3].argmax(1)


class CountsEpochs(Classification):
    """Scales the head after each epoch by state that only a checkpoint can carry over."""

    def __init__(self, settings):
        super().__init__(Network(None, ClassifierHead(6, 3)), settings)
        self.register_buffer("total", torch.zeros(()))

    @torch.no_grad()
    def end_epoch(self, epoch, peers):
        self.total += epoch + 1
        self.classifier.head.linear.bias += self.total


def training(folder, settings, features=FEATURES, kind=CountsEpochs):
    stream = Stream(features, LABELS, Epochs(50, 16, 0), {"weights": np.ones(50, np.float32)})
    engine = EngineSettings(checkpoint_seconds=0)
    return Training(lambda: kind(settings), {"train": stream}, 10, "classifier", folder, engine)


def test_it_takes_the_steps_of_a_textbook_loop(tmp_path, device):
    settings = TrainSettings(optimizer="sgd", lr=0.1, weight_decay=0.01)
    work = training(tmp_path, settings)
    train(work, Place(Peers(device=device)))
    layer = ClassifierHead(6, 3).linear
    optimizer = torch.optim.SGD(layer.parameters(), momentum=0.9, weight_decay=0.01)
    for step in range(10):
        rows = work.streams["train"].sampler.rows(step)
        optimizer.param_groups[0]["lr"] = 0.1 * rate_at(step, 10)
        loss = torch.nn.functional.cross_entropy(
            layer(torch.tensor(FEATURES[rows])), torch.tensor(LABELS[rows])
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        layer.bias.data += {3: 1, 6: 3, 9: 6}.get(step, 0)  # Where each 50 samples are complete.
    torch.testing.assert_close(load_head(tmp_path), layer.state_dict(prefix="linear."))


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_it_resumes_exactly_in_mid_epoch(tmp_path, optimizer, device):
    settings, peers = TrainSettings(optimizer=optimizer, lr=0.1), Peers(device=device)
    curves = train(training(tmp_path / "whole", settings), Place(peers))

    def interrupt(event):
        if event.step == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(training(tmp_path / "cut", settings), Place(peers, interrupt))
    events = []
    resumed = train(training(tmp_path / "cut", settings), Place(peers, events.append))
    assert [event.step for event in events if not event.earlier] == [6, 7, 8, 9, 10]
    assert sum(event.images for event in events) == 160
    losses = [[point["loss/classification"] for _, point in run] for run in (curves, resumed)]
    assert losses[0] == losses[1]
    torch.testing.assert_close(
        load_head(tmp_path / "cut"), load_head(tmp_path / "whole"), rtol=0, atol=0
    )


def test_divergence_stops_with_a_remedy_and_saves_no_model(tmp_path):
    with pytest.raises(UsageError, match=r"diverged.*by step 1\. Lower the learning rates"):
        train(training(tmp_path, TrainSettings(), FEATURES * np.nan), Place())
    assert not list(tmp_path.iterdir())


def test_the_schedule_warms_up_then_falls_and_never_wastes_a_step():
    rates = [rate_at(step, 100) for step in range(100)]
    assert rates[:5] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1])
    assert rates[4:] == sorted(rates[4:], reverse=True)
    assert 0 < rates[-1] < 1e-3
    assert rate_at(0, 1) == 1
