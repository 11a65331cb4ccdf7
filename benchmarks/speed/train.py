"""SimTrans's classifier step beside a stock loop."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode

from weakshot.benchmarks.speed import ceilings
from weakshot.benchmarks.speed.classifier import Stepper, StockLoop, Workload
from weakshot.benchmarks.speed.timing import OURS, Bench, Case, Check, Result, Sides, relative_error
from weakshot.core.objectives.base import Batch
from weakshot.core.peers import Peers
from weakshot.distributed.meter import Meter
from weakshot.distributed.place import Place, best_precision, prepare
from weakshot.distributed.settings import EngineSettings


def measure(bench: Bench) -> Iterator[Result]:
    workload, size = Workload.make(bench.scratch, quick=bench.quick), bench.size(8, 64, 256)
    place, training = Place(Peers(device=bench.device)), workload.training(size)
    decoder, precision = place.decoder(training.engine, workload.side), best_precision(bench.device)
    with closing(training.streams["train"].batches(range(1), place.peers, decoder)) as batches:
        batch = next(batches)
    check, mixed = _check(workload, batch, place.peers).require(), precision == "bfloat16"
    with FlopCounterMode(display=False) as counter:
        workload.backbone()(batch.inputs[:1].cpu()).sum().backward()
    products = {precision: size * counter.get_total_flops() / 2}
    with ExitStack() as stack:
        ours = Stepper(training, place, stack)
        for name, peer, live in (
            ("Classifier step", "a stock loop with a second backbone", True),
            ("Classifier step, both on stored features", "a stock loop", False),
        ):
            stock = StockLoop(workload.objective(live=live), bench.device, mixed=mixed)
            sides: Sides = {OURS: ours, peer: partial(stock, batch)}
            for side in sides.values():
                bench.seconds(side)
            case = Case(
                name,
                f"{workload.architecture} at {workload.side} px, batch {size}, {precision}",
                check,
                sides,
                ceilings.BFLOAT16 if mixed else ceilings.FLOAT32,
                partial(ceilings.least_seconds, bench, **products),
                images=size,
            )
            result = bench.time(case)
            # Between turns the loader fills its queue, so the wait needs a stretch of its own.
            ours.meter = Meter(0)
            replace(bench, turn_seconds=5 * bench.turn_seconds).seconds(ours)
            yield result | {"data_wait_percent": 100 * ours.meter.waited / ours.meter.seconds}


def _check(workload: Workload, batch: Batch, peers: Peers) -> Check:
    """In float32, with both sides' SimNets on the same pixels."""
    few = slice(4)
    batch = Batch(
        batch.inputs[few],
        batch.labels[few],
        batch.rows[few],
        {"weights": batch.extras["weights"][few]},
    )
    objective = workload.objective(live=True).eval()
    stock = StockLoop(objective, peers.device, mixed=False)
    prepare(objective, peers, EngineSettings("float32"))
    (phase,), results = objective.phases(0, {"train": batch}, peers), []
    for loss, net in ((phase.loss, objective.classifier), (stock.loss(batch), stock.net)):
        results.append((loss.detach(), *torch.autograd.grad(loss, next(net.parameters()))))
    # A GPU's float32 convolutions keep 10 bits.
    limit = 0.15 if peers.device.type == "cuda" else 0.01
    return Check("The error of the loss and the stem's gradient", relative_error(*results), limit)
