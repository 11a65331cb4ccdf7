"""Fine-tuned features that are fit to judge labels: no image's come from a network that saw it.

A network that has trained on an image puts it with its label, right or wrong. So two copies of the
backbone each train on half of the images and embed the other half.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import normalize

from weakshot.core.progress import Event, Listener
from weakshot.core.scoring.auto.rows import deal
from weakshot.data_pipes.loader.features import FeatureStore, open_features, write_features
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.store import Artifact
from weakshot.jobs.config import Config
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.stages.classifier import Guidance, train_classifier
from weakshot.jobs.stages.embed import embed
from weakshot.jobs.stages.subsets import keep_rows

HALVES = 2
"""Together they cost one fine-tuning. Each further fold would cost another."""


def cross_fitted(
    context: RunContext,
    splits: Splits,
    config: Config,
    frozen: dict[str, FeatureStore],
    guidance: Guidance,
) -> dict[str, FeatureStore]:
    """Return the `frozen` features of each role, each row extended by its fine-tuned ones.

    `config` must be complete and fine-tune. The halves train under `guidance`.
    """
    halves = _halves(splits, frozen)
    tuned: dict[str, list[FeatureStore]] = {role: [] for role in frozen}
    for half in range(HALVES):
        part = replace(context, suffix=f", half {half + 1}")
        held = {role: store.column("id")[halves[role] == half] for role, store in frozen.items()}
        backbone = _train_without(part, splits, config, guidance, held)
        for role, ids in held.items():
            if len(ids):
                rest = keep_rows(part, splits, role, splits[role].among(ids))
                tuned[role].append(embed(part, rest, config, role, backbone, "tuned"))
    # Each network moves all of its features alike, which must not set its half apart.
    centres = [frozen["web"].mean, *(store.mean for store in tuned["web"])]
    return {
        role: _joined(context, role, frozen[role], halves[role], tuned[role], centres)
        for role in frozen
    }


def _halves(splits: Splits, stores: dict[str, FeatureStore]) -> dict[str, np.ndarray]:
    """Return each row's half [N] by role. Every class is split evenly, and copies stay together."""
    groups = [splits.groups_of(role, store) for role, store in stores.items()]
    ends = np.cumsum([*map(len, groups)])[:-1]
    return dict(zip(stores, np.split(deal(np.concatenate(groups), HALVES), ends), strict=True))


def _train_without(
    context: RunContext,
    splits: Splits,
    config: Config,
    guidance: Guidance,
    held: dict[str, np.ndarray],
) -> Artifact | None:
    """Fine-tune without the images whose ids `held` has by role, and return the backbone."""
    barred = (*guidance.doubtful, *(int(key) for key in held.get("clean", ())))
    config = replace(config, generalized=False)  # The base images are embedded, so must not train.
    rest = splits.withholding(held["web"])
    return train_classifier(context, rest, config, replace(guidance, doubtful=barred)).backbone


def _joined(
    context: RunContext,
    role: str,
    frozen: FeatureStore,
    halves: np.ndarray,
    tuned: list[FeatureStore],
    centres: list[np.ndarray],
) -> FeatureStore:
    """Store each row's frozen and tuned features side by side, both centred and of unit length.

    `tuned` has a store for each half that occurs in `halves` [N]. `centres` are those of the frozen
    features, and then of each half.
    """
    ids, width = frozen.column("id"), len(tuned[0].mean)
    sources = [
        (half, store, store.rows_at(ids[halves == half]))
        for half, store in zip(np.unique(halves), tuned, strict=True)
    ]

    def chunks(listener: Listener) -> Iterator[np.ndarray]:
        for rows, chunk in frozen.chunks():
            extra = np.empty((len(chunk), width), np.float32)
            for half, store, positions in sources:
                own, first = halves[rows] == half, np.count_nonzero(halves[: rows.start] == half)
                extra[own] = store.file[positions[first : first + own.sum()]] - centres[1 + half]
            parts = (normalize(torch.from_numpy(part)) for part in (chunk - centres[0], extra))
            yield torch.cat([*parts], 1).numpy()
            listener(Event(len(chunk)))

    def build(folder: Location, listener: Listener) -> None:
        write_features(folder, frozen, chunks(listener), len(frozen.mean) + width, folder.name)

    depends = [store.fingerprint for store in (frozen, *tuned)]
    stage = context.stage(f"join {role} (tuned)", "joined", 1, depends, build, len(frozen))
    return open_features(stage.path)
