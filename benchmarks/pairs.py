"""SimNet's head on a CPU: speed beside the concatenation, and the memory of a large step.

python -m weakshot.benchmarks.pairs speed|memory
"""

import resource
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import typer
from torch import Tensor, nn

from weakshot.benchmarks.measure import alternate, print_machine, print_table
from weakshot.core.classifier import Network
from weakshot.core.matmul import linear
from weakshot.core.objectives.base import Batch
from weakshot.core.objectives.similarity import Similarity
from weakshot.core.pairwise.reference import ConcatenatingHead
from weakshot.core.peers import Peers
from weakshot.core.settings import SimNetSettings
from weakshot.core.simnet import SimNetHead
from weakshot.distributed.engine import Engine

app = typer.Typer(add_completion=False)


@app.command()
def speed(size: int = 512, width: int = 512, hidden: int = 2048, rounds: int = 3) -> None:
    """Time the head in training mode and float32. The concatenation needs about 10 GiB."""
    torch.manual_seed(0)
    head = SimNetHead(torch.zeros(width), hidden)
    peers = {
        "concatenation": ConcatenatingHead(head),
        "concatenation with our matrix product": ConcatenatingHead(head, linear),
    }
    x, g = torch.randn(size, width, requires_grad=True), torch.randn(size, size)
    ours, theirs = _both_ways(head, x, g), _both_ways(peers["concatenation"], x, g)
    for got, wanted in zip(ours, theirs, strict=True):
        assert (got - wanted).norm() < 1e-2 * wanted.norm(), "the two heads disagree"
    print_machine()
    rows = []
    passes: dict[str, Callable[..., object]] = {"forward": _forward, "with backward": _both_ways}
    for title, run in passes.items():
        cases = {name: partial(run, module, x, g) for name, module in {"": head, **peers}.items()}
        seconds = alternate(cases, rounds)
        fused = seconds.pop("")
        ratios = [f"{value:.2f} s, {value / fused:.0f}×" for value in seconds.values()]
        rows.append([title, f"{1000 * fused:.1f} ms", *ratios])
    print_table([f"M = {size}, D = {width}, H = {hidden}", "weakshot", *peers], rows)


@app.command()
def memory(size: int = 8192, width: int = 512, hidden: int = 2048) -> None:
    """Take one adversarial step, with both optimisers, and give the whole process's peak."""
    settings = SimNetSettings(hidden=hidden, batch_size=size)
    objective = Similarity(Network(None, SimNetHead(torch.zeros(width), hidden)), settings, 0)
    engines = {
        name: Engine(objective.get_submodule(name), settings) for name in objective.optimizers()
    }
    rows = torch.arange(size)
    batches = {name: Batch(torch.randn(size, width), rows % 10, rows) for name in ("base", "novel")}
    before, began = _peak_gib(), time.perf_counter()
    for phase in objective.phases(0, batches, Peers()):
        engines[phase.module].update(phase.loss, 1)
    figures = [
        f"{before:.2f} GiB",
        f"{_peak_gib():.2f} GiB",
        f"{time.perf_counter() - began:.1f} s",
    ]
    print_machine()
    print_table(["M, D, H", "Before the step", "Peak", "Time"], [[(size, width, hidden), *figures]])


@torch.no_grad()
def _forward(module: nn.Module, x: Tensor, g: Tensor) -> Tensor:
    return module(x)


def _both_ways(module: nn.Module, x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    logits = module(x)
    return logits.detach(), torch.autograd.grad(logits, [x, *module.parameters()], g)[0]


def _peak_gib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**30 if sys.platform == "darwin" else 2**20)


if __name__ == "__main__":
    app()
