"""The names stage: an image-text model says how well each image fits the name of its class."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from weakshot.core.errors import some
from weakshot.core.models.text_tower import TextTower
from weakshot.core.progress import Event, Listener
from weakshot.core.scoring.auto.evidence.membership import NAME
from weakshot.core.scoring.auto.evidence.names import OTHER_SUBJECTS, Texts, check_names, name_fits
from weakshot.core.scoring.auto.evidence.typicality import typicality
from weakshot.data_pipes.loader.features import (
    UnitRows,
)
from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.files import read_table, write_table
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.store import Artifact
from weakshot.data_pipes.storage.weights import WEIGHTS, load_tensors, save_tensors
from weakshot.distributed.runtime.devices import best_precision
from weakshot.distributed.tasks.rows import ShardedRows
from weakshot.jobs.config import Config
from weakshot.jobs.inputs.class_names import spellings
from weakshot.jobs.inputs.class_texts import ClassText
from weakshot.jobs.pipeline import RunContext, Splits, Views
from weakshot.jobs.pipeline.zero_shot import ZeroShot
from weakshot.jobs.stages.words.sampling import Embedded, embed_or_infer, even_sample
from weakshot.jobs.stages.words.text_model import (
    is_worth_reading,
    locate_text_tower,
    store_image_tower,
)

VERSION = 4
"""Raise it whenever a change to the code changes the views."""
LOOK = "look"
"""The view of how typical an image is of its class, in the image-text model's features."""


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
    embedded = embed_or_infer(context, splits, config, roles, network)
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
    vectors = dict(zip(classes, load_tensors(phrases.path / WEIGHTS)["names"].numpy(), strict=True))
    zero_shot = ZeroShot({name: vectors[name] for name in used}, embedded.sample) if used else None
    return replace(splits, views=Views(table, stage.fingerprint, about), zero_shot=zero_shot)


def _say(context: RunContext, used: list[str], unused: list[str]) -> None:
    advice = "If they are right, give other words for them in --classes."
    if not used:
        context.note(f"The class names do not pick out their images, so were not used. {advice}")
    elif unused:
        context.note(
            f"The names {some(unused)} do not pick out their images, so were not used. Look at "
            f"those images in the report. {advice}"
        )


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
    context: RunContext, splits: Splits, embedded: Embedded, classes: list[str], texts: Texts
) -> tuple[pa.Table, list[bool]]:
    """Return each image's id and views, and whether each class's name was usable.

    Only web images set the levels, so holding a shot out changes no other image's views.
    """
    stores, sample, web = [*embedded.stores.values()], embedded.sample, embedded.stores["web"]
    labels = torch.from_numpy(np.concatenate([store.labels(classes) for store in stores]))
    weights = torch.zeros(len(labels))
    weights[: len(web)] = torch.from_numpy(~web.among(splits.withheld))
    tested = np.flatnonzero(even_sample(sample) & ~sample.among(splits.withheld))
    images = normalize(torch.from_numpy(sample.file[tested]).float())
    usable = check_names(images, torch.from_numpy(sample.labels(classes)[tested]), texts.names)

    def rows(centre: np.ndarray) -> ShardedRows:
        files = [(UnitRows(store.file, centre), len(store)) for store in stores]
        return ShardedRows(files, context.workers)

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
