"""The classifier step on several workers against one. Each has a GPU, or one core of its own."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from weakshot.benchmarks.harness.timing import OURS, Bench, Case, Check, Result
from weakshot.benchmarks.speed.classifier import Stepper, Workload
from weakshot.core.world import World
from weakshot.distributed.runtime.devices import WorkerContext
from weakshot.distributed.training.loop import Meter

ONE, APART = "one worker", "as many workers that exchange nothing"


def measure(bench: Bench, worker: WorkerContext) -> Iterator[Result]:
    """Time the step on all ranks together, on one alone, and on all without communication.

    Every rank must make the same calls, so a turn is a number of steps and not a time.
    """
    world, bench = worker.world, replace(bench, turn_seconds=0)
    with ExitStack() as stack:
        workload, size = Workload.make(bench.scratch, quick=bench.quick), bench.size(4, 32, 256)
        if not bench.on_gpu:
            _keep_to_one_core(world.rank)
        check, alone = _check(workload, worker), WorkerContext(World(device=world.device))
        together = Stepper(workload.training(size * world.size), worker, stack)
        lone, steps = Stepper(workload.training(size), alone, stack), bench.size(1, 1, 20)

        def turn(stepper: Stepper, steps: int) -> None:
            for _ in range(steps):
                stepper()
            if bench.on_gpu:
                torch.cuda.synchronize()
            dist.barrier(world.cpu_group)

        first_only = partial(turn, lone, 0 if world.rank else steps)
        sides = {OURS: partial(turn, together, steps), ONE: first_only}
        others = {APART: partial(turn, lone, steps)}
        for side in (sides[OURS], others[APART]):
            side()
        name, shape = f"{world.size} workers", f"{workload.architecture}, batch {size} a worker"
        images = steps * size * world.size
        result = bench.time(Case(name, shape, check, sides, APART, others=others, images=images))
    # One worker took a single share of those images.
    result["sides"][ONE]["images"], efficiency = steps * size, result["ratio"]
    yield result | {"ratio": world.size * efficiency, "efficiency_percent": 100 * efficiency}


def _check(workload: Workload, worker: WorkerContext) -> Check:
    """The third step's loss depends on two updates."""
    training, losses = workload.training(2 * worker.world.size), []
    training = replace(training, steps=3, engine=replace(training.engine, precision="float32"))
    for where in (worker, WorkerContext(World(device=worker.world.device))):
        with ExitStack() as stack:
            stepper = Stepper(training, where, stack)
            for _ in range(training.steps):
                stepper.meter = Meter(0)
                stepper()
            losses.append(stepper.meter.read(where.world, 1)["loss/classification"])
    return Check("The error of the third step's loss", abs(losses[0] / losses[1] - 1), 0.02)


def _keep_to_one_core(rank: int) -> None:
    torch.set_num_threads(1)
    if sys.platform == "linux":
        cores = sorted(os.sched_getaffinity(0))
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), {cores[rank % len(cores)]})
