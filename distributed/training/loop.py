"""The one training loop: any objective, on images or features, in process or on Ray Train."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor
from torch.profiler import record_function

from weakshot.core.errors import UsageError
from weakshot.core.objectives.base import Batch, Objective
from weakshot.core.progress import Event
from weakshot.core.world import World
from weakshot.data_pipes.loader.streams import Stream
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.weights import save_network
from weakshot.distributed.runtime import signals
from weakshot.distributed.runtime.devices import WorkerContext, prepare
from weakshot.distributed.runtime.memory import freeing_cycles, keeping_freed_memory
from weakshot.distributed.runtime.tracing import tracing
from weakshot.distributed.settings import EngineSettings
from weakshot.distributed.training import checkpoints
from weakshot.distributed.training.checkpoints import Checkpoint, Position
from weakshot.distributed.training.engine import Engine

logger = logging.getLogger(__name__)
WARMUP_SHARE = 0.05
# Reading the losses waits for the GPU, so it happens about CURVE_POINTS times in a run. The cap on
# the steps between readings keeps a long run's progress and its check for divergence prompt.
CURVE_POINTS = 100
MAX_STEPS_PER_POINT = 100


class Diverged(UsageError):
    """A loss term became NaN or infinite at `step`, which counts from 0."""

    def __init__(self, step: int, term: str, value: float) -> None:
        super().__init__(step, term, value)
        self.step, self.term, self.value = step, term, value

    def __str__(self) -> str:
        return f"Training diverged: the {self.term} loss was {self.value} at step {self.step + 1}."


class Meter:
    """Collects the losses, rows and data waits of the steps from `first` on.

    Values stay on the device until they are read, so that no step waits for the GPU.
    """

    def __init__(self, first: int) -> None:
        self.first, self.waited = first, 0.0
        self._terms: dict[str, list[Tensor]] = defaultdict(list)
        self._rows: dict[int, list[Tensor]] = defaultdict(list)
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def add_batches(self, batches: Iterable[Batch]) -> None:
        for number, batch in enumerate(batches):
            self._rows[number].append(batch.rows)

    def add_terms(self, terms: Mapping[str, Tensor]) -> None:
        for name, value in terms.items():
            self._terms[name].append(value.detach().float())

    def read(self, world: World, images: int) -> dict[str, float]:
        """Return the mean losses, the throughput and the data wait of these steps.

        `images` is how many they took over all ranks. Every rank must call this, and all raise
        `Diverged` if a loss was not finite.
        """
        names = list(self._terms)
        values = world.sum(torch.stack([torch.stack(self._terms[n]) for n in names], 1)).cpu()
        for step, term in (~values.isfinite()).nonzero()[:1].tolist():
            raise Diverged(self.first + step, names[term], values[step, term].item())
        means, seconds = values.mean(0).tolist(), self.seconds
        return {f"loss/{name}": mean for name, mean in zip(names, means, strict=True)} | {
            "images_per_second": images / seconds,
            "data_wait_percent": 100 * self.waited / seconds,
        }

    def seen(self, before: int) -> int:
        """Add these steps' rows to the digest `before`, and return the new digest.

        It is a sum of hashes, so it ignores order, but changes if any sample comes more or less
        often.
        """
        # The high bits tell the streams apart. The odd multipliers only scramble the bits.
        rows = [torch.cat(row) + (number << 40) for number, row in self._rows.items()]
        mixed = (torch.cat(rows) + 1) * 0x2545F4914F6CDD1D
        return (before + int(((mixed ^ (mixed >> 29)) * 0x369DEA0F31A53F85).sum())) % 2**64


@dataclass(frozen=True)
class Training:
    """All that a training run depends on. It is sent to each worker, which builds the objective."""

    build: Callable[[], Objective]
    streams: Mapping[str, Stream]
    """The inputs, by the names that the objective reads. The first one defines an epoch."""
    steps: int
    keep: str
    """The name of the objective's child network that is saved to `folder` at the end."""
    folder: Location
    """Where the checkpoints and the trained network go."""
    engine: EngineSettings
    seed: int = 0
    image_size: int | None = None
    """The side of the decoded images, or None when training on stored features."""
    trace: Location | None = None
    """Where rank 0 writes a profile of a few steps."""
    also: Sequence[str] = ()
    """Further networks to save, each in a folder of its name."""

    @property
    def images_per_step(self) -> int:
        return sum(stream.sampler.size for stream in self.streams.values())


def rate_at(step: int, steps: int) -> float:
    """The share of the peak learning rate: a linear warm-up, then a half cosine."""
    warmup = math.ceil(WARMUP_SHARE * steps)
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step + 1 - warmup) / (steps + 1 - warmup))) / 2


class Trainer:
    """An objective with its engines and loaders, ready for the step after `start`."""

    def __init__(
        self,
        training: Training,
        worker: WorkerContext,
        stack: ExitStack,
        saved: Checkpoint | None = None,
    ) -> None:
        """Build everything, from `saved` if given.

        Closing `stack` frees the engines and loaders.
        """
        self._training, self._world = training, worker.world
        torch.default_generator.manual_seed(training.seed)
        # Only the children that have an optimiser go into training mode, in `_engine`.
        self.objective = objective = training.build().eval()
        if saved:
            saved.restore_weights(objective)
        prepare(objective, worker.world, training.engine)
        stack.enter_context(torch.enable_grad())
        if training.image_size and worker.world.device.type == "cpu":
            stack.enter_context(keeping_freed_memory())
        self.engines = {
            name: stack.enter_context(closing(_engine(objective, name, training.engine, worker)))
            for name in objective.optimizers()
        }
        if saved:
            saved.restore_optimizers(self.engines)
        self.start = saved.at if saved else Position(0, [], 0)
        self.steps, size = range(self.start.step, training.steps), training.image_size
        decoder = worker.decoder(training.engine, size) if size else None
        self._loaders = {
            name: stack.enter_context(closing(stream.batches(self.steps, worker.world, decoder)))
            for name, stream in training.streams.items()
        }

    def take_step(self, step: int, meter: Meter) -> None:
        """Fetch the batches and run each phase of one step, without waiting for the device."""
        asked_at = time.monotonic()
        with record_function("wait for data"):
            batches = {name: next(loader) for name, loader in self._loaders.items()}
        meter.waited += time.monotonic() - asked_at
        meter.add_batches(batches.values())
        for phase in self.objective.phases(step, batches, self._world):
            engine = self.engines[phase.module]
            with record_function(f"update {phase.module}"):
                if phase.more:
                    engine.accumulate(phase.loss)
                else:
                    engine.update(phase.loss, rate_at(step, self._training.steps))
            meter.add_terms(phase.terms)
        sampler = next(iter(self._training.streams.values())).sampler
        # These are the epochs that ended within this step, of which there are usually none.
        for epoch in range(*(s * sampler.size // sampler.count for s in (step, step + 1))):
            self.objective.end_epoch(epoch, self._world)


@freeing_cycles()
def train(training: Training, worker: WorkerContext) -> Position:
    """Run, or resume, to the last step, save the networks, and return the final position.

    Every rank calls this. On SIGTERM or Ctrl-C it writes a checkpoint, and then raises as
    `signals.stop` does.
    """
    world, folder = worker.world, training.folder
    saved = checkpoints.latest(folder, world, lambda text: worker.report(Event(note=text)))
    with ExitStack() as stack:
        trainer = Trainer(training, worker, stack, saved)
        at = trainer.start
        steps = trainer.steps
        objective = trainer.objective
        engines = trainer.engines
        logger.debug("Training from step %d of %d on %s", at.step, training.steps, world.device)
        worker.report(Event(at.step * training.images_per_step, earlier=True))
        for step, scalars in at.curves:
            worker.report(Event(0, scalars, step, earlier=True))
        interval = min(MAX_STEPS_PER_POINT, max(1, training.steps // CURVE_POINTS))
        meter, saved_at = Meter(at.step), time.monotonic()
        stack.enter_context(signals.deferred())
        saver = stack.enter_context(closing(checkpoints.Saver(folder, world)))
        trace = training.trace if world.rank == 0 else None
        before_step = stack.enter_context(tracing(trace, len(steps)))
        for step in steps:
            before_step()
            trainer.take_step(step, meter)
            # Clocks and signals differ between ranks, which must all save at the same step.
            overdue = time.monotonic() - saved_at >= training.engine.checkpoint_seconds
            done, (stop, due) = step + 1, world.any(signals.asked.is_set(), overdue)
            if done % interval and done < training.steps and not (stop or due):
                continue
            # Only here does the host wait for the device.
            images = (done - meter.first) * training.images_per_step
            rate = {"learning_rate_share": rate_at(step, training.steps)}
            scalars = meter.read(world, images) | rate
            at = Position(done, [*at.curves, (done, scalars)], meter.seen(at.seen))
            worker.report(Event(images, scalars, done, waited=meter.waited, spent=meter.seconds))
            if stop:
                _stop_at(at, saver, trainer, world)
            if due and done < training.steps:
                saver.save(objective, engines, at)
                saved_at = time.monotonic()
            meter = Meter(done)
        saver.wait()
        for name in (training.keep, *training.also) if world.rank == 0 else ():
            network = getattr(objective, name)
            spec = network.backbone.spec if network.backbone else None
            target = folder if name == training.keep else folder / name
            save_network(target, network.state_dict(), spec)
        # A stop that came during that upload keeps the stage from being published.
        if steps and world.any(signals.asked.is_set())[0]:
            _stop_at(at, saver, trainer, world)
    return at


def _stop_at(at: Position, saver: checkpoints.Saver, trainer: Trainer, world: World) -> NoReturn:
    saver.save(trainer.objective, trainer.engines, at)
    saver.wait()
    world.any(True)  # No rank may report the stop before the checkpoint is whole.
    signals.stop()


def _engine(
    objective: Objective, name: str, settings: EngineSettings, worker: WorkerContext
) -> Engine:
    module, optimizer = objective.get_submodule(name).train(), objective.optimizers()[name]
    if not worker.deepspeed:
        return Engine(module, optimizer)
    from weakshot.distributed.training.deepspeed_engine import DeepSpeedEngine

    zero = int(worker.world.device.type == "cuda") if settings.zero is None else settings.zero
    return DeepSpeedEngine(module, optimizer, worker.world, zero)
