import signal
import sys
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from weakshot.core.errors import UsageError
from weakshot.core.models.classifier import ClassifierHead, Network
from weakshot.core.objectives.classification import Classification
from weakshot.core.settings import TrainSettings
from weakshot.core.world import World
from weakshot.data_pipes.loader.samplers import Epochs
from weakshot.data_pipes.loader.streams import Stream
from weakshot.data_pipes.storage.weights import load_head
from weakshot.distributed.runtime.devices import WorkerContext
from weakshot.distributed.runtime.signals import on_signals
from weakshot.distributed.settings import EngineSettings
from weakshot.distributed.training.loop import Training, rate_at, train

FEATURES = np.random.default_rng(0).normal(size=(50, 6)).astype(np.float32)
LABELS = FEATURES[:, :3].argmax(1)


class CountsEpochs(Classification):
    """Scales the head after each epoch by state that only a checkpoint can carry over."""

    def __init__(self, settings):
        super().__init__(Network(None, ClassifierHead(6, 3)), settings)
        self.register_buffer("total", torch.zeros(()))

    @torch.no_grad()
    def end_epoch(self, epoch, world):
        self.total += epoch + 1
        self.classifier.head.linear.bias += self.total


def training(folder, settings, features=FEATURES, kind=CountsEpochs):
    stream = Stream(features, LABELS, Epochs(50, 16, 0), {"weights": np.ones(50, np.float32)})
    engine = EngineSettings(checkpoint_seconds=0)
    return Training(lambda: kind(settings), {"train": stream}, 10, "classifier", folder, engine)


def test_it_takes_the_steps_of_a_textbook_loop(tmp_path, device):
    settings = TrainSettings(optimizer="sgd", lr=0.1, weight_decay=0.01)
    work = training(tmp_path, settings)
    train(work, WorkerContext(World(device=device)))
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
    settings, world = TrainSettings(optimizer=optimizer, lr=0.1), World(device=device)
    whole = train(training(tmp_path / "whole", settings), WorkerContext(world))

    def interrupt(event):
        if event.step == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(training(tmp_path / "cut", settings), WorkerContext(world, interrupt))
    events = []
    resumed = train(training(tmp_path / "cut", settings), WorkerContext(world, events.append))
    assert [event.step for event in events if not event.earlier] == [6, 7, 8, 9, 10]
    assert sum(event.images for event in events) == 160
    losses = [[point["loss/classification"] for _, point in r.curves] for r in (whole, resumed)]
    assert (losses[0], whole.seen) == (losses[1], resumed.seen)
    torch.testing.assert_close(
        load_head(tmp_path / "cut"), load_head(tmp_path / "whole"), rtol=0, atol=0
    )


def interrupted(folder, step, how, **engine):
    def listen(event):
        if event.step == step:
            how()

    work = training(folder, TrainSettings(lr=0.1))
    work = replace(work, engine=replace(work.engine, **engine))
    with pytest.raises((SystemExit, KeyboardInterrupt)) as ended, on_signals():
        train(work, WorkerContext(report=listen))
    return work, ended.value


def fresh_steps(work):
    events = []
    train(work, WorkerContext(report=events.append))
    steps = [event.step for event in events if event.step and not event.earlier]
    return steps, [event.note for event in events if event.note]


def flip_a_bit(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: flip_a_bit(data, len(data) - 5),
        lambda data: flip_a_bit(data, data.index(b"position") + 12),
        lambda data: flip_a_bit(data, data.index(b"exp_avg")),
    ],
)
def test_two_checkpoints_are_kept_and_a_damaged_one_gives_way(tmp_path, damage):
    train(training(tmp_path / "whole", TrainSettings(lr=0.1)), WorkerContext())
    work, _ = interrupted(tmp_path / "cut", 6, sys.exit)
    before, last = sorted(work.folder.iterdir())
    assert before.name == "checkpoint-0000000004.safetensors"
    last.write_bytes(damage(last.read_bytes()))
    steps, (note,) = fresh_steps(work)
    assert (steps[0], f"{last} is damaged" in note) == (5, True)
    torch.testing.assert_close(
        load_head(work.folder), load_head(tmp_path / "whole"), rtol=0, atol=0
    )


@pytest.fixture
def _in_the_foreground():
    """A background job, as the tests may be, ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("_in_the_foreground")
@pytest.mark.parametrize(
    ("numbers", "raised", "resumes_at"),
    [
        ([signal.SIGTERM] * 2, "Stopped(143)", 8),
        ([signal.SIGINT], "KeyboardInterrupt()", 8),
        ([signal.SIGINT] * 2, "KeyboardInterrupt()", 1),
    ],
)
def test_a_signal_takes_a_checkpoint_but_a_second_ctrl_c_does_not_wait(
    tmp_path, numbers, raised, resumes_at
):
    work, error = interrupted(
        tmp_path, 6, lambda: [*map(signal.raise_signal, numbers)], checkpoint_seconds=3600
    )
    assert (repr(error), fresh_steps(work)) == (raised, ([*range(resumes_at, 11)], []))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_digest_of_the_samples_shows_a_repeated_step(tmp_path):
    work = training(tmp_path, TrainSettings())
    stream = work.streams["train"]

    class Stuttering(Epochs):
        def rows(self, step):
            return super().rows(max(1, step))

    other = {"train": replace(stream, sampler=Stuttering(50, 16, 0))}
    other = replace(work, streams=other, folder=tmp_path / "other")
    assert train(work, WorkerContext()).seen != train(other, WorkerContext()).seen


def test_divergence_names_its_very_step_and_saves_nothing(tmp_path):
    work, features = training(tmp_path, TrainSettings()), FEATURES.copy()
    features[work.streams["train"].sampler.rows(2)[0]] = np.nan
    work = replace(
        training(tmp_path, TrainSettings(), features), steps=5000, engine=EngineSettings()
    )
    with pytest.raises(UsageError, match=r"classification loss was nan at step 3\."):
        train(work, WorkerContext())
    assert not list(tmp_path.iterdir())


def test_the_schedule_warms_up_then_falls_and_never_wastes_a_step():
    rates = [rate_at(step, 100) for step in range(100)]
    assert rates[:5] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1])
    assert rates[4:] == sorted(rates[4:], reverse=True)
    assert 0 < rates[-1] < 1e-3
    assert rate_at(0, 1) == 1


def test_a_signal_after_the_last_step_loses_no_step(tmp_path):
    term = partial(signal.raise_signal, signal.SIGTERM)
    work, _ = interrupted(tmp_path, 10, term, checkpoint_seconds=3600)
    assert fresh_steps(work) == ([], [])


def test_the_next_step_does_not_wait_for_a_checkpoint_nor_change_it(tmp_path, monkeypatch):
    went_on, written = threading.Event(), []

    def write(path, tensors, about):
        before = {name: value.clone() for name, value in tensors.items()}
        waited = went_on.wait(60)
        written.append(waited and all(before[name].equal(tensors[name]) for name in before))

    monkeypatch.setattr("weakshot.distributed.training.checkpoints.save_dense", write)
    worker = WorkerContext(report=lambda event: event.step == 2 and went_on.set())
    train(training(tmp_path, TrainSettings(lr=0.1)), worker)
    assert written == [True] * 9
