"""`Splits`: a run's data. Each stage that changes it returns a new one."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.store import Artifact
from weakshot.jobs.config import ROLES, Config
from weakshot.jobs.pipeline.zero_shot import ZeroShot


class SkippedFile(NamedTuple):
    """A row of skipped.csv: an input that the run could not use."""

    source: str
    reason: str
    input: str
    """The SRC that holds it."""


EVALUATION_ROLES = ("val", "test")


class Views(NamedTuple):
    """Further columns about the images, which follow them by id into any subset."""

    samples: Samples
    fingerprint: str
    about: Mapping[str, Any]
    """Where they come from, for metrics.json."""

    def of(self, *sets: Samples) -> pa.Table:
        """Return the columns for the sets laid end to end, with nulls for unknown images."""
        table = self.samples.table
        ids = pa.array(np.concatenate([samples.column("id") for samples in sets]))
        return table.drop_columns("id").take(pc.index_in(ids, table["id"].combine_chunks()))


@dataclass(frozen=True, eq=False)
class Splits(Mapping[str, Samples]):
    """The sets of images by role (web, base, clean, val or test), and what is known about them."""

    sets: Mapping[str, Samples]
    """Each is a `Manifest` of images, or a `FeatureStore` if it needs no embedding."""
    backbone: Artifact | None = None
    """The network that embeds them, as it was given. None if the sources are features."""
    origins: Mapping[str, Samples] = field(default_factory=dict)
    """By role: the `input`, that is the SRC, that each `id` comes from."""
    skipped: tuple[SkippedFile, ...] = ()
    groups: Mapping[str, Samples] = field(default_factory=dict)
    """By role: the `duplicate_group` of each `id`."""
    withheld: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The ids of the web images that are scored but never trained on."""
    verified: Mapping[int, str | None] = field(default_factory=dict)
    """From a reviewed web image's id to its true class, or to None if it has none."""
    views: Views | None = None
    """How well each web and clean image fits its class, by an image-text model."""
    zero_shot: ZeroShot | None = None
    """That model's own classifier. The fingerprint of `views` covers it."""
    captions: Views | None = None
    """Each web image's `caption`."""

    def __getitem__(self, role: str) -> Samples:
        return self.sets[role]

    def __iter__(self) -> Iterator[str]:
        return iter(self.sets)

    def __len__(self) -> int:
        return len(self.sets)

    def with_set(self, role: str, samples: Samples) -> "Splits":
        """Return a copy in which `samples` are the set of that role."""
        return replace(self, sets={**self.sets, role: samples})

    def only(self, roles: Collection[str]) -> "Splits":
        """Return a copy that has no sets but those of these roles."""
        return replace(self, sets={role: self[role] for role in self if role in roles})

    def withholding(self, ids: np.ndarray) -> "Splits":
        """Return a copy in which the web images with these ids are also kept from training."""
        return replace(self, withheld=np.union1d(self.withheld, ids))

    def class_counts(self) -> dict[str, Counter[str]]:
        """Return, by role, the number of images of each class."""
        return {role: samples.class_counts() for role, samples in self.items()}

    def groups_of(self, role: str, samples: Samples) -> np.ndarray:
        """Return a group number [N] for each sample, which only its copies, in any set, share.

        `samples` are any rows of the role's set, in any order. An image without copies gets a
        negative number of its own.
        """
        known = self.groups[role]
        numbers = known.table["duplicate_group"].fill_null(0).to_numpy()
        alone = -(np.arange(1, len(known) + 1) * len(ROLES) + ROLES.index(role))
        return np.where(numbers > 0, numbers, alone)[known.rows_of(samples)]


def training_roles(config: Config, given: Collection[str]) -> list[str]:
    """Return those of the `given` roles that the classifier trains on."""
    wanted = ("web", "clean", "base") if config.generalized else ("web", "clean")
    return [role for role in wanted if role in given]


def trained_classes(config: Config, splits: Splits) -> list[str]:
    """Return the classifier's classes, in the order of its outputs."""
    roles = training_roles(config, splits)
    return sorted({name for role in roles for name in splits[role].classes})
