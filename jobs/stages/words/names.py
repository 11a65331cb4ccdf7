"""The names stage: an image-text model says how well each image fits the name of its class."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from weakshot.core.errors import some
from weakshot.core.models.kernel_ridge import KernelRidge
from weakshot.core.models.text_tower import TextTower
from weakshot.core.progress import Event, Listener, ignore
from weakshot.core.scoring.auto.evidence.membership import NAME
from weakshot.core.scoring.auto.evidence.names import OTHER_SUBJECTS, Texts, check_names, name_fits
from weakshot.core.scoring.auto.evidence.typicality import typicality
from weakshot.data_pipes.loader.features import (
    FeatureStore,
    UnitRows,
    open_features,
    write_features,
)
from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.files import read_table, write_table
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.store import Artifact
from weakshot.data_pipes.storage.weights import WEIGHTS, load_tensors, save_tensors
from weakshot.distributed.runtime.devices import best_precision
from weakshot.distributed.tasks.auto import ShardedRows
from weakshot.jobs.config import Config
from weakshot.jobs.inputs.class_names import spellings
from weakshot.jobs.inputs.class_texts import ClassText
from weakshot.jobs.pipeline import RunContext, Splits, Views
from weakshot.jobs.stages.embed import embed_unprojected
from weakshot.jobs.stages.subsets import keep_rows
from weakshot.jobs.stages.words.text_model import (
    is_worth_reading,
    locate_text_tower,
    store_image_tower,
)

VERSION = 3
"""Raise it whenever a change to the code changes the views."""
SAMPLE, SAMPLE_PER_CLASS, MAX_SAMPLE = 3000, 8, 12_000
"""By default the image-text model sees SAMPLE web images, and more for each class. The most is set
by the memory of `KernelRidge`, which is then 1.1 GiB."""
LOOK = "look"
"""The view of how typical an image is of its class, in the image-text model's features."""


class _Embedded(NamedTuple):
    """The image-text model's features, measured or inferred."""

    stores: dict[str, FeatureStore]
    """Of every web and clean image, by role."""
    sample: FeatureStore
    """Of the web images that the model really saw."""


def view_by_names(
    context: RunContext, splits: Splits, config: Config, texts: Mapping[str, ClassText]
) -> Splits:
    """Return the splits with the `views` of the config's text model, and say if names were used.

    `splits` must have been through `remove_copies`, and `texts` must cover their classes.
    """
    roles = [role for role in ("web", "clean") if role in splits]
    classes = sorted({name for role in roles for name in splits[role].classes})
    other = spellings(config.other, classes) if config.other else []
    named = [ClassText() if name in other else texts[name] for name in classes]
    if not is_worth_reading([text.phrases for text in named]):
        context.note(
            f"The class names, such as {classes[0]!r}, are only codes, so they were not used. Name "
            "them in --classes, and more wrong images will be found."
        )
        return splits
    network = store_image_tower(context, config)
    embedded = _embed(context, splits, config, roles, network)
    phrases = _embed_texts(context, locate_text_tower(config), network, named)

    def build(folder: Location, listener: Listener) -> dict[str, Any]:
        vectors = Texts(**load_tensors(phrases.path / WEIGHTS))
        table, usable = _views(context, splits, embedded, classes, vectors)
        write_table(folder / "views.parquet", table)
        listener(Event(len(table)))
        return {"usable": usable}

    stores = [store.fingerprint for store in embedded.stores.values()]
    depends = (stores, phrases.fingerprint, splits.withheld.tolist())
    total = sum(map(len, embedded.stores.values()))
    stage = context.stage("match names", "views", VERSION, depends, build, total)
    used = [name for name, ok in zip(classes, stage.facts["usable"], strict=True) if ok]
    unused = sorted({*splits["web"].classes} - {*used, *other})
    _say(context, used, unused)
    about = {"model": config.text_model, "used": len(used), "unused": unused}
    about |= {"images": len(embedded.sample)}
    table = Samples(read_table(stage.path / "views.parquet"))
    return replace(splits, views=Views(table, stage.fingerprint, about))


def _say(context: RunContext, used: list[str], unused: list[str]) -> None:
    advice = "If they are right, give other words for them in --classes."
    if not used:
        context.note(f"The class names do not pick out their images, so were not used. {advice}")
    elif unused:
        context.note(
            f"The names {some(unused)} do not pick out their images, so were not used. Look at "
            f"those images in the report. {advice}"
        )


def _embed(
    context: RunContext, splits: Splits, config: Config, roles: list[str], network: Artifact
) -> _Embedded:
    """Embed a small set whole. Of a large one, embed a sample, and infer the rest from it."""
    web = splits["web"]
    size = config.names.images or min(MAX_SAMPLE, SAMPLE + SAMPLE_PER_CLASS * len(web.classes))

    def embed(sets: Splits, role: str) -> FeatureStore:
        return embed_unprojected(context, sets, config, role, network, "text model")

    if len(web) <= size or network == splits.backbone:
        stores = {role: embed(splits, role) for role in roles}
        return _Embedded(stores, stores["web"])
    kept = _even_sample(web, size) & ~web.among(splits.withheld)
    sample = embed(keep_rows(context, splits, "web", kept), "web")
    known = {role: embed_unprojected(context, splits, config, role) for role in roles}
    stores = {role: _infer(context, role, known[role], known["web"], sample) for role in roles}
    return _Embedded(stores, sample)


def _even_sample(web: Samples, size: int) -> np.ndarray:
    """Mask `size` rows, evenly from the classes. Ids are hashes, so the lowest are a fair draw."""
    labels = web.labels(web.classes)
    order = np.lexsort((web.column("id"), labels))
    ranks = np.arange(len(web)) - np.searchsorted(labels[order], labels[order])
    kept = np.zeros(len(web), bool)
    kept[order[np.argsort(ranks, kind="stable")[:size]]] = True
    return kept


def _infer(
    context: RunContext, role: str, store: FeatureStore, web: FeatureStore, sample: FeatureStore
) -> FeatureStore:
    """Predict the image-text model's features of `store` from the backbone's."""

    def build(folder: Location, listener: Listener) -> None:
        device = context.workers.device
        pairs = (web.file[web.rows_of(sample)], sample.file.read_half(range(len(sample))))
        ridge = KernelRidge.fit(*(torch.from_numpy(x).to(device).float() for x in pairs))

        def predict(chunk: np.ndarray) -> np.ndarray:
            listener(Event(len(chunk)))
            return ridge(torch.from_numpy(chunk).to(device)).cpu().numpy()

        chunks = (predict(chunk) for _, chunk in store.chunks())
        write_features(folder, store, chunks, len(sample.mean), folder.name)

    depends = (store.fingerprint, web.fingerprint, sample.fingerprint)
    title = f"infer {role} (text model)"
    return open_features(context.stage(title, "inferred", 1, depends, build, len(store)).path)


def _embed_texts(
    context: RunContext, tower: TextTower, network: Artifact, named: list[ClassText]
) -> Artifact:
    """Store the `Texts` of these classes. A class without a name gets zeros."""
    phrases = [*OTHER_SUBJECTS, *(p for text in named for p in (*text.phrases, *text.unwanted))]
    phrases = list(dict.fromkeys(phrases))
    bfloat16 = best_precision(torch.device("cpu")) == "bfloat16"

    def build(folder: Location, listener: Listener) -> None:
        vectors, scale = tower.embed(phrases, bfloat16=bfloat16)
        numbers = {phrase: number for number, phrase in enumerate(phrases)}

        def of(wanted: tuple[str, ...]) -> torch.Tensor:
            return vectors[[numbers[phrase] for phrase in wanted]]

        names = normalize(torch.stack([of(text.phrases).sum(0) for text in named]))
        unwanted = pad_sequence([of(text.unwanted) for text in named], batch_first=True)
        texts = Texts(scale * names, scale * of(OTHER_SUBJECTS), scale * unwanted)
        save_tensors(folder / WEIGHTS, texts._asdict())

    # The image tower's fingerprint covers the file of weights that the two towers share.
    depends = (network.fingerprint, OTHER_SUBJECTS, named)
    return context.stage("embed names", "texts", 1, depends, build)


def _views(
    context: RunContext, splits: Splits, embedded: _Embedded, classes: list[str], texts: Texts
) -> tuple[pa.Table, list[bool]]:
    """Return each image's id and views, and whether each class's name was usable.

    Only web images set the levels, so holding a shot out changes no other image's views.
    """
    stores, sample, web = [*embedded.stores.values()], embedded.sample, embedded.stores["web"]
    labels = torch.from_numpy(np.concatenate([store.labels(classes) for store in stores]))
    weights = torch.zeros(len(labels))
    weights[: len(web)] = torch.from_numpy(~web.among(splits.withheld))
    tested = np.flatnonzero(~sample.among(splits.withheld))[:: -(-len(sample) // MAX_SAMPLE)]
    images = normalize(torch.from_numpy(sample.file[tested]).float())
    usable = check_names(images, torch.from_numpy(sample.labels(classes)[tested]), texts.names)

    def rows(centre: np.ndarray) -> ShardedRows:
        files = [(UnitRows(store.file, centre), len(store)) for store in stores]
        return ShardedRows(files, context.workers, ignore)

    fits = name_fits(rows(0 * web.mean), labels, weights, texts, usable)
    centre = web.balanced_mean(~web.among(splits.withheld))
    columns = {
        "id": np.concatenate([store.column("id") for store in stores]),
        LOOK: typicality(rows(centre), labels, weights, len(classes), fits.fit).numpy(),
        NAME: fits.fit.numpy(),
        "rival": pa.array(classes, pa.large_string()).take(fits.rival.numpy()),
        "rival_fit": fits.rival_fit.numpy(),
    }
    return pa.table(columns), usable.tolist()
