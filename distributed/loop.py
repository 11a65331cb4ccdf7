"""The one training loop: any objective, on images or features, in process or on Ray Train."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass

import torch
from torch import Tensor

from weakshot.core.errors import UsageError
from weakshot.core.objectives.base import Objective
from weakshot.core.peers import Peers
from weakshot.data_pipes.loader import Stream
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.weights import save_network
from weakshot.distributed import checkpoints
from weakshot.distributed.checkpoints import CHECKPOINT, Curves, Position
from weakshot.distributed.engine import Engine
from weakshot.distributed.place import Event, Place, prepare
from weakshot.distributed.settings import EngineSettings

WARMUP_SHARE = 0.05
CURVE_POINTS = 100
MOST_STEPS_PER_POINT = 100


@dataclass(frozen=True)
class Training:
    """All that a training run depends on. It is sent to each worker, which builds the objective."""

    build: Callable[[], Objective]
    streams: Mapping[str, Stream]
    steps: int
    keep: str
    """The objective's network that is saved to `folder` at the end."""
    folder: Location
    engine: EngineSettings
    seed: int = 0
    image_size: int | None = None

    @property
    def images_per_step(self) -> int:
        return sum(stream.sampler.size for stream in self.streams.values())


def rate_at(step: int, steps: int) -> float:
    """The share of the peak learning rate: a linear warm-up, then a half cosine."""
    warmup = math.ceil(WARMUP_SHARE * steps)
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step + 1 - warmup) / (steps + 1 - warmup))) / 2


def train(training: Training, place: Place) -> Curves:
    """Run, or resume, to the last step. Every rank calls this."""
    peers, path = place.peers, training.folder / CHECKPOINT
    torch.default_generator.manual_seed(training.seed)
    objective = training.build().eval()
    start, curves = checkpoints.restore_weights(path, objective)
    prepare(objective, peers, training.engine)
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        engines = {
            name: stack.enter_context(closing(_engine(objective, name, training.engine, place)))
            for name in objective.optimizers()
        }
        if start:
            checkpoints.restore_optimizers(path, engines, start)
        place.report(Event(start * training.images_per_step, earlier=True))
        for step, scalars in curves:
            place.report(Event(0, scalars, step, earlier=True))

        steps, size = range(start, training.steps), training.image_size
        decoder = place.decoder(training.engine, size) if size else None
        loaders = {
            name: stack.enter_context(closing(stream.batches(steps, peers, decoder)))
            for name, stream in training.streams.items()
        }
        sampler = next(iter(training.streams.values())).sampler
        interval = min(MOST_STEPS_PER_POINT, max(1, training.steps // CURVE_POINTS))
        meter, saved_at = _Meter(), time.monotonic()
        for step in steps:
            asked_at = time.monotonic()
            batches = {name: next(loader) for name, loader in loaders.items()}
            meter.waited += time.monotonic() - asked_at
            rate = rate_at(step, training.steps)
            for phase in objective.phases(step, batches, peers):
                engines[phase.module].update(phase.loss, rate)
                meter.add(phase.terms)
            meter.steps += 1
            done = step + 1
            for epoch in range(*(s * sampler.size // sampler.count for s in (step, done))):
                objective.end_epoch(epoch, peers)
            if done % interval and done < training.steps:
                continue
            # Only here does the host wait for the device.
            scalars = meter.read(peers, training.images_per_step) | {"learning_rate_share": rate}
            _refuse_divergence(scalars, done)
            curves.append((done, scalars))
            place.report(Event(meter.steps * training.images_per_step, scalars, done))
            due = time.monotonic() - saved_at >= training.engine.checkpoint_seconds
            if done < training.steps and peers.sum(torch.tensor(+due, device=peers.device)):
                checkpoints.save(path, objective, engines, Position(done, curves), peers)
                saved_at = time.monotonic()
            meter = _Meter()
        if peers.rank == 0:
            network = getattr(objective, training.keep)
            spec = network.backbone.spec if network.backbone else None
            save_network(training.folder, network.state_dict(), spec)
    return curves


def _engine(objective: Objective, name: str, settings: EngineSettings, place: Place) -> Engine:
    module, optimizer = objective.get_submodule(name).train(), objective.optimizers()[name]
    if not place.deepspeed:
        return Engine(module, optimizer)
    from weakshot.distributed.deepspeed_engine import DeepSpeedEngine

    return DeepSpeedEngine(module, optimizer, place.peers, settings.zero)


class _Meter:
    """Sums of the logged terms since the last point of the curves, kept on the device."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor | float] = defaultdict(float)
        self.steps, self.waited, self.began = 0, 0.0, time.monotonic()

    def add(self, terms: Mapping[str, Tensor]) -> None:
        for name, value in terms.items():
            self.sums[name] = self.sums[name] + value.detach()

    def read(self, peers: Peers, images_per_step: int) -> dict[str, float]:
        sums = torch.stack([torch.as_tensor(value) for value in self.sums.values()])
        means = (peers.sum(sums) / self.steps).tolist()
        seconds = time.monotonic() - self.began
        return {f"loss/{name}": mean for name, mean in zip(self.sums, means, strict=True)} | {
            "images_per_second": self.steps * images_per_step / seconds,
            "data_wait_percent": 100 * self.waited / seconds,
        }


def _refuse_divergence(scalars: Mapping[str, float], step: int) -> None:
    for name, value in scalars.items():
        if not math.isfinite(value):
            raise UsageError(
                f"Training diverged: {name} was {value} by step {step}. Lower the learning rates "
                "(lr and backbone_lr, under train or simnet)."
            )
