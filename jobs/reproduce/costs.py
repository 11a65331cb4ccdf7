"""The time and the disk that each stage of a run takes, from assumed rates."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from weakshot.core.models.backbones import Backbone
from weakshot.core.scoring.relevance.scorers import SCORERS
from weakshot.core.settings import NetworkSettings
from weakshot.data_pipes.sources.npz import Archive
from weakshot.data_pipes.storage.files import fingerprint
from weakshot.data_pipes.threads import available_cores
from weakshot.distributed.runtime.devices import local_gpus
from weakshot.distributed.tasks.graphs import EXACT_ROWS
from weakshot.jobs.config import Config
from weakshot.jobs.methods import method_named
from weakshot.jobs.methods.baselines import BASELINES
from weakshot.jobs.methods.sweep import PAIRS, can_sweep
from weakshot.jobs.pipeline import schedules
from weakshot.jobs.reproduce.datasets.layout import BASE_ONLY, Dataset
from weakshot.jobs.reproduce.plan import PROBES, Run
from weakshot.jobs.reproduce.prepare import preparation_key, pretraining_of
from weakshot.jobs.stages.backbone import locate_backbone
from weakshot.jobs.stages.duplicates import searched_against

GPU_RATE, CORE_RATE = 34e12, 50e9
"""Multiply-adds a second: ResNet-50 training at 2,800 images a second, and a core with AVX-512."""
GRAPH_WIDTH = 80
"""What a search spends on a pair, and a GCN on a row, whatever the width: as so many features."""
MAX_IMAGES, PACKED_IMAGES, PACKED_BYTES = 7000, 400, 35_000
"""Assumed for a worker: images loaded a second, images packed a second, and bytes an image."""
EDIT_IMAGES = 200
"""The images that a worker checks in a second for being edits of held-out ones."""
WORKER_IMAGES = 8
"""The fewest images of a batch that a worker gets. With fewer, a GPU would mostly wait."""
SWEEP_GAIN = 3
"""How many times as fast the points of a search are when they train together, on a CPU."""
STEP_SECONDS, ROW_SECONDS, RUN_SECONDS = 2e-3, 5e-6, 1
"""The assumed overheads of a training step, of a row of features and of a run."""


class Cost(NamedTuple):
    """One stage's seconds on one worker, and its bytes in the store."""

    stage: object
    """What tells it from other stages."""
    seconds: float
    disk: float
    spread: bool = False
    """Whether it is made before any run, on all the workers."""
    workers: int = 0
    """The most workers that it can keep busy, if it trains a backbone."""


class Network(NamedTuple):
    """A backbone's multiply-adds for one image, its number of weights and its feature width."""

    multiply_adds: float
    weights: int
    width: int


def worker_rate(workers: int, address: str | None) -> float:
    """Return one worker's multiply-adds a second. A cluster is taken to have GPUs."""
    return GPU_RATE if address or local_gpus() else CORE_RATE * max(1, available_cores() / workers)


def costs_of(run: Run, dataset: Dataset, rate: float) -> dict[str, Cost]:
    """Return a run's stages, by fingerprints that are equal where two runs share a stage."""
    gain = SWEEP_GAIN if run.validates and can_sweep(run.config, PAIRS) else 1
    costs = _stage_costs(run, dataset, rate)
    return {
        fingerprint(c.stage): c if c.spread else c._replace(seconds=c.seconds / gain) for c in costs
    }


def _stage_costs(run: Run, dataset: Dataset, rate: float) -> Iterator[Cost]:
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

    def training(
        stage: object, count: int, times: float, epochs: int | None, batch: int = 0
    ) -> Cost:
        size = config.train.batch_size or schedules.BATCH_SIZE
        if config.finetune and times:
            seconds = passes(3 * times * count * (epochs or schedules.FINETUNE_EPOCHS) + count)
            disk, batch = 4 * net.weights + 2 * net.width * count, min(size, batch or size)
            return Cost((trial, stage), seconds, disk, workers=max(1, batch // WORKER_IMAGES))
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
        if not dataset.is_features and searched_against(config, sizes):
            yield Cost((run.dataset, role, config.backbone, "edits"), total / EDIT_IMAGES, 0, True)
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
            yield training(
                (simnet, "backbone"), base, domains, simnet.epochs or 1, simnet.batch_size
            )
        seen = (
            simnet.batch_size**2 if simnet.adversarial_pairs == "all" else simnet.adversarial_pairs
        )
        per_hidden_unit = simnet.batch_size * net.width + (domains - 1) * seen * simnet.hidden
        step_seconds = 8 * simnet.hidden * per_hidden_unit / rate + STEP_SECONDS
        yield Cost((trial, simnet), steps * step_seconds, 8 * net.width * simnet.hidden)
    elif method.denoises:
        if config.method not in SCORERS or SCORERS[config.method].needs_graph:
            most = math.inf if config.relevance.exact else EXACT_ROWS
            pairs = sum(count * min(count, most) for count in sizes["web"].values()) / 2
            searching = pairs * (net.width + GRAPH_WIDTH) / rate
            yield Cost((prepared, "graphs"), searching, 400 * sizes["web"].total())
        fitting = 2 * 32 * config.relevance.steps * rows["web"] * (net.width + GRAPH_WIDTH) / rate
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
