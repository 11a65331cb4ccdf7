"""--dry-run: each run's time and disk, from assumed rates. A shared stage counts once."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from weakshot.core.models.backbones import Backbone
from weakshot.core.settings import NetworkSettings
from weakshot.data_pipes.sources.npz import Archive
from weakshot.data_pipes.storage.files import fingerprint
from weakshot.data_pipes.threads import available_cores
from weakshot.distributed.runtime.devices import local_gpus
from weakshot.jobs.config import Config
from weakshot.jobs.methods import method_named
from weakshot.jobs.methods.baselines import BASELINES
from weakshot.jobs.pipeline import schedules
from weakshot.jobs.reproduce.datasets import Library
from weakshot.jobs.reproduce.datasets.layout import BASE_ONLY, Dataset
from weakshot.jobs.reproduce.plan import PROBES, Run, Table
from weakshot.jobs.reproduce.prepare import preparation_key, pretraining_of
from weakshot.jobs.stages.backbone import locate_backbone

GPU_RATE, CORE_RATE = 34e12, 16e9
"""Multiply-adds a second. The first is ResNet-50 training at 2,800 images a second."""
MAX_IMAGES, PACKED_IMAGES, PACKED_BYTES = 7000, 400, 35_000
"""Assumed for a worker: images loaded a second, images packed a second, and bytes an image."""
STEP_SECONDS, ROW_SECONDS, RUN_SECONDS = 2e-3, 5e-6, 1
"""The assumed overheads of a training step, of a row of features and of a run."""


class Cost(NamedTuple):
    """One stage's seconds on one worker, and its bytes in the store."""

    stage: object
    """What tells it from other stages."""
    seconds: float
    disk: float
    spread: bool = False
    """Whether all the workers share it."""


class Network(NamedTuple):
    """A backbone's multiply-adds for one image, its number of weights and its feature width."""

    multiply_adds: float
    weights: int
    width: int


def estimate(tables: Sequence[Table], library: Library, workers: int, address: str | None) -> str:
    """Return the text of --dry-run: each cell's runs, time and disk, and the totals."""
    on_gpus = bool(address or local_gpus())
    rate = GPU_RATE if on_gpus else CORE_RATE * max(1, available_cores() / workers)
    stages, keys, lines, seconds = dict[str, Cost](), set[str](), [], 0.0
    for table in tables:
        lines.append(f"{table.name}: {table.recipe.title}")
        earlier, longest = len(stages), 0.0
        for (row, column), cell in table.cells.items():
            if row not in table.chosen:
                continue
            search = cell.runs[0].search if cell.runs else None
            runs = [
                run for run in (*(search.runs if search else ()), *cell.runs) if run.key not in keys
            ]
            keys.update(run.key for run in runs)
            new: list[Cost] = []
            for run in runs:
                costs = {fingerprint(c.stage): c for c in _costs(run, library[run.dataset], rate)}
                added = [stages.setdefault(key, c) for key, c in costs.items() if key not in stages]
                longest = max(longest, sum(c.seconds for c in added if not c.spread))
                new += added
            noun = "run" if len(runs) == 1 else "runs"
            figures = f"{len(runs):4} {noun:4}{_time(_seconds(new)):>10}{_size(new):>10}"
            lines.append(f"  {f'{row} | {column}':52}{cell.obstacle or figures}")
        made = [*stages.values()][earlier:]
        shared = _seconds([cost for cost in made if cost.spread])
        seconds += shared / workers + max(longest, (_seconds(made) - shared) / workers)
    kind = "an H100 each" if on_gpus else "this host's cores"
    return "\n".join(
        [
            *lines,
            f"{len(keys):,} runs: about {_time(seconds)} on {workers} worker{'s' * (workers > 1)} "
            f"with {kind}, and {_size([*stages.values()])} of store.",
            "These are rough estimates for an empty store. A shared stage counts where it is first "
            "needed. Nothing was written.",
        ]
    )


def _costs(run: Run, dataset: Dataset, rate: float) -> Iterator[Cost]:
    """Yield the cost of each stage of a run, at `rate` multiply-adds a second."""
    config, data, prepared = run.config, run.data, preparation_key(run)
    method = method_named(config.method)
    sizes = {role: dataset.counts(role) for role in dataset.roles & {*run.roles}}
    limits = {"web": data.web_images, "base": data.base_images, "clean": data.shots}
    rows = {
        role: sum(min(n, limits.get(role) or n) for n in size.values())
        for role, size in sizes.items()
    }
    if dataset.known.phases:
        rows = {role: count // (1 if role == "base" else 2) for role, count in rows.items()}
    if data.base_classes:
        rows["base"] = (
            rows["base"] * min(data.base_classes, len(sizes["base"])) // len(sizes["base"])
        )
    source = {"base": ["base"], "web": ["web"], "both": ["base", "web"]}[data.similarity_from]
    base = sum(rows.get(role, 0) for role in source)
    trial = (prepared, data, config.seed, run.validates)
    train = rows["web"] + rows.get("clean", 0) + rows.get("base", 0) * config.generalized
    content = dataset.source("web")[0].content
    net = Network(0, 0, content.width) if isinstance(content, Archive) else _network(config)

    def passes(images: float) -> float:
        return images * max(net.multiply_adds / rate, bool(net.multiply_adds) / MAX_IMAGES)

    def training(stage: object, count: int, times: float, epochs: int | None) -> Cost:
        size = config.train.batch_size or schedules.BATCH_SIZE
        if config.finetune:
            seconds = passes(3 * times * count * (epochs or schedules.FINETUNE_EPOCHS) + count)
            return Cost((trial, stage), seconds, 4 * net.weights + 2 * net.width * count)
        steps = times * (epochs * count / size if epochs else schedules.MIN_HEAD_STEPS)
        seconds = steps * (STEP_SECONDS + size * ROW_SECONDS)
        return Cost((trial, stage), seconds, 4 * net.width * len(sizes["web"]))

    for role, counts in sizes.items():
        total = counts.total()
        if not dataset.is_features:
            yield Cost(
                (run.dataset, role, config.pack), total / PACKED_IMAGES, total * PACKED_BYTES, True
            )
        if not config.finetune or not method.finetunes:
            stage = (run.dataset, role, config.backbone, config.image_size)
            yield Cost(stage, passes(total) + total * ROW_SECONDS, 4 * net.width * total, True)
    if pretraining := pretraining_of(run):
        images = 3 * dataset.counts("base").total() * (pretraining.epochs or 0)
        yield Cost((run.dataset, config.backbone), passes(images), 8 * net.weights, True)
    yield Cost(run.key, RUN_SECONDS, 0)
    if run.method in BASELINES:
        for name in BASELINES[run.method].parts or [run.method]:
            yield training((name, "train"), train, BASELINES[name].passes, config.epochs)
            yield training((name, "base"), base, BASELINES[name].base_passes, config.epochs)
        return
    if method.trains_simnet:
        simnet, domains = config.simnet, 1 + config.simnet.adversarial
        steps = (simnet.head_steps or 300) * (simnet.head_steps != 0)
        if config.finetune:
            steps += simnet.epochs * base // simnet.batch_size
            yield training("warm-up", rows["web"], simnet.warmup != "none", simnet.warmup_epochs)
            yield training((simnet, "backbone"), base, domains, simnet.epochs or 1)
        seen = (
            simnet.batch_size**2 if simnet.adversarial_pairs == "all" else simnet.adversarial_pairs
        )
        per_hidden_unit = simnet.batch_size * net.width + (domains - 1) * seen * simnet.hidden
        step_seconds = 8 * simnet.hidden * per_hidden_unit / rate + STEP_SECONDS
        yield Cost((trial, simnet), steps * step_seconds, 8 * net.width * simnet.hidden)
    elif method.denoises:
        pairs = sum(count**2 for count in sizes["web"].values()) / 2
        yield Cost((prepared, "graphs"), pairs * net.width / rate, 400 * sizes["web"].total())
        fitting = 2 * 32 * config.relevance.steps * rows["web"] * net.width / rate
        yield Cost((run.key, "scores"), fitting, 30 * rows["web"])
    if run.method not in PROBES:
        live = method.trains_simnet and config.simtrans.graph_features == "live"
        times = (config.train.classifier != "prototype") * (1 + live * config.simtrans.graph / 3)
        yield training(run.key, train, times, config.epochs)


def _network(config: Config) -> Network:
    return _measured(config.backbone_name.removeprefix(BASE_ONLY), config.image_size)


@cache
def _measured(name: str, image_size: int | None) -> Network:
    """ResNet-10 counts as half a ResNet-18."""
    if name == "resnet10":
        whole = _measured("resnet18", image_size)
        return Network(whole.multiply_adds / 2, whole.weights // 2, whole.width)
    config = Config(backbone=name, image_size=image_size, network=NetworkSettings(pretrained=False))
    backbone = Backbone(spec := locate_backbone(config).spec)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        features = backbone(torch.zeros(1, 3, spec.image_size, spec.image_size))
    weights = sum(parameter.numel() for parameter in backbone.parameters())
    return Network(counter.get_total_flops() / 2, weights, features.shape[1])


def _time(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"


def _seconds(costs: Sequence[Cost]) -> float:
    return sum(cost.seconds for cost in costs)


def _size(costs: Sequence[Cost]) -> str:
    count = sum(cost.disk for cost in costs)
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
