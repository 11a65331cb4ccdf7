"""What many runs share, made once on all the workers: packs, a base-only backbone, features."""

import json
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.files import fingerprint
from weakshot.jobs.config import Config, with_settings
from weakshot.jobs.inputs.sources import Source
from weakshot.jobs.output.display import Display
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.reproduce.datasets.layout import BASE_ONLY, Dataset, Known
from weakshot.jobs.reproduce.plan import Run
from weakshot.jobs.run.fit import complete_config
from weakshot.jobs.run.plan import plan_run
from weakshot.jobs.run.run import open_run
from weakshot.jobs.stages.classifier import train_classifier
from weakshot.jobs.stages.copies import remove_copies
from weakshot.jobs.stages.embed import embed_unprojected
from weakshot.jobs.stages.subsets import keep_rows

RESNET10 = {"architecture": "resnet18", "model_args": {"layers": [1, 1, 1, 1]}}
PRETRAINING = {
    **{"finetune": True, "epochs": 90, "network.pretrained": False},
    **{"network.batch_statistics": True, "augment.rotation": 0, "augment.min_scale": 0.08},
    **{"train.optimizer": "sgd", "train.lr": 0.1, "train.backbone_lr": 0.1},
    **{"train.weight_decay": 1e-4, "train.batch_size": 256},
    **{"duplicates.collapse": False, "duplicates.placeholder": 0},
}
"""How a backbone is trained from scratch on the base classes."""


@dataclass(frozen=True)
class Prepared:
    """A data set that is packed, embedded and rid of copies, ready to be sent to workers."""

    config: Config
    """With its automatic sizes, decoder and precision filled in."""
    folds: dict[bool, Splits]
    """The sets under False and, if it has validation classes, the sets of those under True."""
    images: dict[str, Samples]
    """The web and test sets before any embedding, for figures."""
    known: Known
    notes: list[str]


def preparation_key(run: Run) -> str:
    """Return a key that is equal for all runs that can share one `Prepared`."""
    return fingerprint(run.dataset, shared_settings(run.config))


def shared_settings(config: Config) -> Config:
    """Return a config that keeps only the settings that shape the data."""
    names = ("backbone", "image_size", "finetune", "generalized", "other")
    sections = ("pack", "duplicates", "engine")
    network = replace(Config().network, pretrained=config.network.pretrained)
    shared = {name: getattr(config, name) for name in names + sections}
    return Config(method="plain", network=network, **shared)


def pretraining_of(run: Run) -> Config | None:
    """Return the config of the base classifier whose backbone the run wants, if it wants one."""
    if not (name := run.config.backbone or "").startswith(BASE_ONLY):
        return None
    settings = {"backbone": name.removeprefix(BASE_ONLY), "generalized": False, "other": None}
    quick = {"epochs": 1} if run.quick else {}
    return with_settings(shared_settings(run.config), PRETRAINING | settings | quick)


def prepare(
    context: RunContext, run: Run, roles: Collection[str], dataset: Dataset, address: str | None
) -> Prepared:
    """Pack and embed the `roles` of a data set, for all runs that share this one's key."""
    config = shared_settings(run.config)
    if pretraining := pretraining_of(run):
        backbone = _pretrain(context, pretraining, dataset.source("base"), address)
        config = with_settings(config, {"backbone": backbone, "network.pretrained": True})
    needed = sorted({*roles, "val"} & dataset.roles)
    sources = [source for role in needed for source in dataset.source(role)]
    with _opened(context, config, sources, address) as (context, splits, config):
        images = {role: splits[role] for role in ("web", "test")}
        # Whole shards are embedded, so that rows which treat duplicates differently share them.
        frozen = () if config.finetune else splits
        whole = {role: embed_unprojected(context, splits, config, role) for role in frozen}
        splits, _ = remove_copies(context, splits, config)
        for role, store in whole.items():
            kept = store.among(splits[role].column("id"))
            splits = keep_rows(context, splits.with_set(role, store), role, kept)
        splits = replace(splits, origins={}, skipped=())  # It is sent to workers, without these.
        folds = {False: splits}
        for validates, classes in zip((True, False), dataset.known.phases or (), strict=False):
            folds[validates] = splits
            for role in ("web", "clean", "test"):
                kept = splits[role].labels(classes) >= 0
                folds[validates] = keep_rows(context, folds[validates], role, kept)
        # A run's lists of duplicates and of skipped files are not written here.
        notes = [re.sub(r"(?<=\.) (See )?\w+\.csv.*", "", note) for note in context.record.notes]
        return Prepared(config, folds, images, dataset.known, notes)


def _pretrain(context: RunContext, config: Config, base: list[Source], address: str | None) -> str:
    with tempfile.TemporaryDirectory(prefix="weakshot-") as scratch:
        if config.backbone == "resnet10":
            Path(scratch, "config.json").write_text(json.dumps(RESNET10))
            config = replace(config, backbone=scratch)
        sources = [replace(source, role="web") for source in base]
        with _opened(context, config, sources, address) as (context, splits, config):
            splits, _ = remove_copies(context, splits, config)
            return str(train_classifier(context, splits, complete_config(splits, config)).head.path)


@contextmanager
def _opened(
    context: RunContext, config: Config, sources: list[Source], address: str | None
) -> Iterator[tuple[RunContext, Splits, Config]]:
    with tempfile.TemporaryDirectory(prefix="weakshot-") as scratch:
        # The sources are open already, so their roles need only be named.
        named = {source.role: str(Path(scratch, source.role)) for source in sources}
        where = {
            "out": str(Path(scratch, "run")),
            "store": str(context.store.root),
            "address": address,
        }
        config = with_settings(config, named | where | {"workers": 1})
        plan = plan_run(config, Display(quiet=True), sources=sources)
        with open_run(replace(plan, notes=[]), context.display, context.workers) as opened:
            yield opened
