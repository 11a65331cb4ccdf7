"""What many runs share, made once on all the workers: packs, a base-only backbone, features."""

import json
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.files import fingerprint
from weakshot.data_pipes.storage.locations import Location
from weakshot.distributed.workers.base import Workers
from weakshot.jobs.config.loading import with_settings
from weakshot.jobs.config.schema import Config
from weakshot.jobs.inputs.sources import Source
from weakshot.jobs.output.display import Display
from weakshot.jobs.pipeline.context import Job
from weakshot.jobs.pipeline.fold import Fold
from weakshot.jobs.reproduce.datasets.layout import BASE_ONLY, Dataset, Known
from weakshot.jobs.reproduce.plan import Run
from weakshot.jobs.run.run import open_job, plan_run, settle
from weakshot.jobs.stages.classifier import train_classifier
from weakshot.jobs.stages.embed import embed_unprojected
from weakshot.jobs.stages.subsets import keep_only
from weakshot.jobs.stages.verdicts import Marks

RESNET10 = {"architecture": "resnet18", "model_args": {"layers": [1, 1, 1, 1]}}
PRETRAINING = {
    **{"finetune": True, "epochs": 90, "network.pretrained": False},
    **{"network.batch_statistics": True, "augment.rotation": 0, "augment.min_scale": 0.08},
    **{"train.optimizer": "sgd", "train.lr": 0.1, "train.backbone_lr": 0.1},
    **{"train.weight_decay": 1e-4, "train.batch_size": 256},
    **{"duplicates.collapse": False, "duplicates.placeholder": 0},
}


@dataclass(frozen=True)
class Prepared:
    config: Config
    """With its automatic sizes, decoder and precision filled in."""
    folds: dict[bool, Fold]
    """By whether it is that of the validation classes."""
    images: dict[str, Samples]
    """The web and test sets before any embedding, for figures."""
    known: Known
    notes: list[str]


@dataclass(frozen=True)
class Site:
    store: Location
    address: str | None
    workers: Workers
    display: Display


def preparation_key(run: Run) -> str:
    return fingerprint(run.dataset, shared_settings(run.config))


def shared_settings(config: Config) -> Config:
    """Those that shape the data."""
    names = (
        "backbone",
        "image_size",
        "finetune",
        "generalized",
        "other",
        "pack",
        "duplicates",
        "engine",
    )
    network = replace(Config().network, pretrained=config.network.pretrained)
    return Config(method="plain", network=network, **{k: getattr(config, k) for k in names})


def pretraining_of(run: Run) -> Config | None:
    """The settings of the base classifier whose backbone the run wants."""
    if not (name := run.config.backbone or "").startswith(BASE_ONLY):
        return None
    settings = PRETRAINING | {
        "backbone": name.removeprefix(BASE_ONLY),
        "generalized": False,
        "other": None,
    }
    return with_settings(
        shared_settings(run.config), settings | ({"epochs": 1} if run.quick else {})
    )


def prepare(run: Run, roles: Collection[str], dataset: Dataset, site: Site) -> Prepared:
    config = shared_settings(run.config)
    if pretraining := pretraining_of(run):
        backbone = _pretrain(pretraining, dataset.source("base"), site)
        config = with_settings(config, {"backbone": backbone, "network.pretrained": True})
    sources = [
        own for role in sorted({*roles, "val"} & dataset.roles) for own in dataset.source(role)
    ]
    with _opened(config, sources, site) as job:
        images = {role: job.sets[role] for role in ("web", "test")}
        # Whole shards are embedded, so that rows which treat duplicates differently share them.
        frozen = () if config.finetune else job.sets
        whole = {role: embed_unprojected(job, role, job.backbone) for role in frozen}
        settle(job, Marks([], []))
        for role, store in whole.items():
            kept, job.sets[role] = store.among(job.sets[role].column("id")), store
            keep_only(job, role, kept)
        folds = {False: Fold.of(job)}
        if phases := dataset.known.phases:
            folds = {True: _narrowed(job, phases[0]), False: _narrowed(job, phases[1])}
        # A run's lists of duplicates and of skipped files are not written here.
        notes = [re.sub(r"(?<=\.) (See )?\w+\.csv.*", "", note) for note in job.notes]
        return Prepared(job.config, folds, images, dataset.known, notes)


def _narrowed(whole: Job, classes: Sequence[str]) -> Fold:
    job = replace(whole, sets=dict(whole.sets))
    for role in ("web", "clean", "test"):
        keep_only(job, role, job.sets[role].labels(classes) >= 0)
    return Fold.of(job)


def _pretrain(config: Config, base: list[Source], site: Site) -> str:
    with tempfile.TemporaryDirectory(prefix="weakshot-") as scratch:
        if config.backbone == "resnet10":
            Path(scratch, "config.json").write_text(json.dumps(RESNET10))
            config = replace(config, backbone=scratch)
        with _opened(config, [replace(own, role="web") for own in base], site) as job:
            settle(job, Marks([], []))
            return str(train_classifier(job).head.path)


@contextmanager
def _opened(config: Config, sources: list[Source], site: Site) -> Iterator[Job]:
    with tempfile.TemporaryDirectory(prefix="weakshot-") as scratch:
        # The sources are open already, so their roles need only be named.
        named = {own.role: str(Path(scratch, own.role)) for own in sources}
        where = {
            "out": str(Path(scratch, "run")),
            "store": str(site.store),
            "address": site.address,
        }
        config = with_settings(config, named | where | {"workers": 1})
        plan = plan_run(config, Display(quiet=True), sources=sources)
        with open_job(replace(plan, notes=[]), site.display, site.workers) as job:
            yield job
