"""SimTrans's classifier step beside a stock loop."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from weakshot.benchmarks.harness import ceilings
from weakshot.benchmarks.harness.timing import (
    OURS,
    Bench,
    Case,
    Check,
    Result,
    Sides,
    relative_error,
)
from weakshot.benchmarks.speed.classifier import Stepper, StockLoop, Workload
from weakshot.core.objectives.base import Batch
from weakshot.core.world import World
from weakshot.distributed.runtime.devices import WorkerContext, best_precision, prepare
from weakshot.distributed.runtime.memory import in_use, watch_memory
from weakshot.distributed.settings import EngineSettings
from weakshot.distributed.training.loop import Meter

_APART: dict[str, Any] = {}
"""The state of the stock loop's own process."""


def measure(bench: Bench) -> Iterator[Result]:
    """Time our step against a stock loop, with and without a second backbone for SimNet."""
    workload, size = Workload.make(bench.scratch, quick=bench.quick), bench.size(8, 64, 256)
    worker, training = WorkerContext(World(device=bench.device)), workload.training(size)
    decoder = worker.decoder(training.engine, workload.side)
    precision = best_precision(bench.device)
    with closing(training.streams["train"].batches(range(1), worker.world, decoder)) as batches:
        batch = next(batches)
    check, mixed = _check(workload, batch, worker.world).require(), precision == "bfloat16"
    with FlopCounterMode(display=False) as counter:
        workload.backbone()(batch.inputs[:1].cpu()).sum().backward()
    products = {precision: size * counter.get_total_flops() / 2}
    with ExitStack() as stack:
        ours, apart, threads = Stepper(training, worker, stack), None, torch.get_num_threads()
        if not (bench.on_gpu or bench.quick):
            apart = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
        for name, peer, live in (
            ("Classifier step", "a stock loop with a second backbone", True),
            ("Classifier step, both on stored features", "a stock loop", False),
        ):
            stock = StockLoop(workload.objective(live=live), bench.device, mixed=mixed)
            sides: Sides = {OURS: ours, peer: partial(stock, batch)}
            others: Sides = {}
            elsewhere = {}
            if apart:  # In this process it gains from what our trainer asks of malloc.
                others[f"{peer}, with our malloc settings"] = sides[peer]
                apart.submit(_set_up, workload, batch, live, mixed, threads).result()
                sides[peer] = lambda: apart.submit(_step).result()
                elsewhere[peer] = lambda: apart.submit(_growth).result()
            for side in (sides | others).values():
                bench.seconds(side)
            case = Case(
                name,
                f"{workload.architecture} at {workload.side} px, batch {size}, {precision}",
                check,
                sides,
                ceilings.BFLOAT16 if mixed else ceilings.FLOAT32,
                partial(ceilings.min_seconds, bench, **products),
                others,
                size,
                elsewhere,
            )
            result = bench.time(case)
            # Between turns the loader fills its queue, so the wait needs a stretch of its own.
            ours.meter = Meter(0)
            replace(bench, turn_seconds=5 * bench.turn_seconds).seconds(ours)
            yield result | {"data_wait_percent": 100 * ours.meter.waited / ours.meter.seconds}


def _set_up(workload: Workload, batch: Batch, live: bool, mixed: bool, threads: int) -> None:
    torch.set_num_threads(threads)
    stock = StockLoop(workload.objective(live=live), torch.device("cpu"), mixed=mixed)
    _APART.update(step=partial(stock, batch), growth=0)


def _step() -> None:
    before = in_use().host
    with watch_memory() as peak:
        _APART["step"]()
    _APART["growth"] = peak.host - before


def _growth() -> int:
    return _APART["growth"]


def _check(workload: Workload, batch: Batch, world: World) -> Check:
    """In float32, with both sides' SimNets on the same pixels."""
    few = slice(4)
    batch = Batch(
        batch.inputs[few],
        batch.labels[few],
        batch.rows[few],
        {"weights": batch.extras["weights"][few]},
    )
    objective = workload.objective(live=True).eval()
    stock = StockLoop(objective, world.device, mixed=False)
    prepare(objective, world, EngineSettings("float32"))
    (phase,), results = objective.phases(0, {"train": batch}, world), []
    for loss, net in ((phase.loss, objective.classifier), (stock.loss(batch), stock.net)):
        results.append((loss.detach(), *torch.autograd.grad(loss, next(net.parameters()))))
    # A GPU's float32 convolutions keep 10 bits.
    limit = 0.15 if world.device.type == "cuda" else 0.01
    return Check("The error of the loss and the stem's gradient", relative_error(*results), limit)
