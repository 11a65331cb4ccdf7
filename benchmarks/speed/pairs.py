"""SimNet's head, its kernel and its adversarial step."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count

import torch
from torch import Tensor

from weakshot.benchmarks.harness import ceilings
from weakshot.benchmarks.harness.timing import OURS, Bench, Case, Check, Result, relative_error
from weakshot.benchmarks.speed.peers import pair_heads
from weakshot.core import pair_logits
from weakshot.core.models.classifier import Network
from weakshot.core.models.simnet import SimNetHead
from weakshot.core.objectives.base import Batch
from weakshot.core.objectives.similarity import Similarity
from weakshot.core.settings import SimNetSettings
from weakshot.core.world import World
from weakshot.distributed.runtime.devices import prepare
from weakshot.distributed.settings import EngineSettings
from weakshot.distributed.training.engine import Engine

PER_TERM = 6
"""Float32 instructions for each i, j and h: two forward, and two for each side's gradient."""


def measure(bench: Bench) -> Iterator[Result]:
    """Time SimNet's head, its pairwise kernel alone, and its adversarial step."""
    shape = bench.size((12, 8, 16), (512, 512, 2048), (1024, 2048, 8192))
    yield bench.time(_head(bench, *shape))
    yield bench.time(_kernel(bench, shape[0], shape[2]))
    settings = SimNetSettings(hidden=16, batch_size=20) if bench.quick else SimNetSettings()
    for case in _adversarial(bench, settings, shape[1]):
        yield bench.time(case)


def _head(bench: Bench, size: int, width: int, hidden: int) -> Case:
    head = SimNetHead(torch.zeros(width), hidden)
    prepare(head, World(device=bench.device), EngineSettings())
    x = torch.randn(size, width, device=bench.device, requires_grad=True)
    g = torch.randn(size, size, device=bench.device)

    def ours() -> tuple[Tensor, Tensor]:
        logits = head(x)
        return logits.detach(), torch.autograd.grad(logits, [x, *head.parameters()], g)[0]

    ours()  # It leaves real statistics, which the peer needs and we do not.
    peer = partial(pair_heads.TiledConcatenation(head.eval()), x, g)
    error = relative_error(ours(), peer())
    head.train()
    return Case(
        "SimNet head, forward and backward",
        f"M = {size:,}, D = {width:,}, H = {hidden:,}",
        Check("The error of the logits and gradient", error, _limit(head)),
        {OURS: ours, "concatenation in tiles": peer},
        *_ceiling(bench, head, 6 * size * width * hidden, size**2 * hidden),
    )


def _kernel(bench: Bench, size: int, hidden: int) -> Case:
    a, b, w, g = (
        torch.randn(shape, device=bench.device)
        for shape in ((size, hidden), (size, hidden), (hidden,), (size, size))
    )
    forms = {OURS: pair_heads.by_autograd(pair_logits), **pair_heads.kernels(bench)}
    sides = {name: partial(form, a, b, w, g) for name, form in forms.items()}
    ours, *theirs = (side() for side in sides.values())
    error = max(relative_error(ours, other) for other in theirs)
    return Case(
        "Pairwise kernel, forward and backward",
        f"M = {size:,}, H = {hidden:,}",
        Check("The error of the logits and gradients", error, 1e-3),
        sides,
        ceilings.FLOAT32,
        partial(ceilings.min_seconds, bench, PER_TERM * size**2 * hidden),
    )


def _adversarial(bench: Bench, settings: SimNetSettings, width: int) -> Iterator[Case]:
    size, hidden, world = settings.batch_size, settings.hidden, World(device=bench.device)
    rows = torch.arange(size, device=bench.device)
    batches = {
        name: Batch(torch.randn(size, width, device=bench.device), rows % 10, rows)
        for name in ("base", "novel")
    }

    def objective(pairs: SimNetSettings) -> Similarity:
        torch.manual_seed(0)
        built = Similarity(Network(None, SimNetHead(torch.zeros(width), hidden)), pairs, 0)
        prepare(built, world, EngineSettings())
        return built

    every = replace(settings, adversarial_pairs="all")
    head = objective(every).simnet.head
    peer = partial(pair_heads.AdversarialStep(objective(every)), *batches.values())
    for name, chosen in (("all pairs", every), ("defaults", settings)):
        ours = _stepper(objective(chosen), batches, world)
        losses = [ours(), ours()][-1]  # The second step's depend on both first updates.
        if chosen is every:
            error = relative_error(losses, [peer(), peer()][-1])
            check = Check("The error of the second step's losses on all pairs", error, _limit(head))
        seen = size**2 if chosen.adversarial_pairs == "all" else chosen.adversarial_pairs
        products = 8 * size * width * hidden + 8 * seen * hidden**2
        yield Case(
            f"Adversarial step, {name}",
            f"M = {size}, D = {width:,}, H = {hidden:,}",
            check,
            {OURS: ours, "concatenation of all pairs": peer},
            *_ceiling(bench, head, products, size**2 * hidden),
        )


def _stepper(
    objective: Similarity, batches: dict[str, Batch], world: World
) -> Callable[[], tuple[Tensor, ...]]:
    trained, steps = objective.optimizers().items(), count()
    engines = {
        name: Engine(objective.get_submodule(name), optimizer) for name, optimizer in trained
    }

    def step() -> tuple[Tensor, ...]:
        losses = []
        for phase in objective.phases(next(steps), batches, world):
            engines[phase.module].update(phase.loss, 1)
            losses.append(phase.loss.detach())
        return tuple(losses)

    return step


def _limit(head: SimNetHead) -> float:
    """Rounding moves some pairs across the ReLU's corner, which changes their gradients."""
    return 0.15 if head.in_bfloat16 else 0.01


def _ceiling(
    bench: Bench, head: SimNetHead, products: int, terms: int
) -> tuple[str, Callable[[], float]]:
    minimum = partial(ceilings.min_seconds, bench)
    if head.in_bfloat16:
        return ceilings.MIXED, partial(minimum, PER_TERM * terms, products)
    return ceilings.FLOAT32, partial(minimum, PER_TERM * terms + products)
