"""The memory of a large step of SimNet's head, on a CPU."""

import time

import torch

from weakshot.benchmarks.harness.measure import print_machine
from weakshot.benchmarks.harness.tables import print_table
from weakshot.core.models.classifier import Network
from weakshot.core.models.simnet import SimNetHead
from weakshot.core.objectives.base import Batch
from weakshot.core.objectives.similarity import Similarity
from weakshot.core.settings import SimNetSettings
from weakshot.core.world import World
from weakshot.distributed.runtime.memory import in_use, watch_memory
from weakshot.distributed.training.engine import Engine


def memory(size: int = 8192, width: int = 512, hidden: int = 2048) -> None:
    """Take one adversarial step, with both optimisers, and give the whole process's peak."""
    settings = SimNetSettings(hidden=hidden, batch_size=size)
    objective = Similarity(Network(None, SimNetHead(torch.zeros(width), hidden)), settings, 0)
    engines = {
        name: Engine(objective.get_submodule(name), settings) for name in objective.optimizers()
    }
    rows = torch.arange(size)
    batches = {name: Batch(torch.randn(size, width), rows % 10, rows) for name in ("base", "novel")}
    before, began = in_use(), time.perf_counter()
    with watch_memory() as peak:
        for phase in objective.phases(0, batches, World()):
            engines[phase.module].update(phase.loss, 1)
    figures = [
        f"{before.host / 2**30:.2f} GiB",
        f"{peak.host / 2**30:.2f} GiB",
        f"{time.perf_counter() - began:.1f} s",
    ]
    print_machine()
    print_table(["M, D, H", "Before the step", "Peak", "Time"], [[(size, width, hidden), *figures]])
