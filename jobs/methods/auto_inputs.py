"""What `auto` is given: the run's sets, turned into its labelling and its kinds of evidence."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from weakshot.core.errors import UsageError, some
from weakshot.core.rng import generator
from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.diagnoses import cohesion
from weakshot.core.scoring.auto.evidence.anchors import Anchors
from weakshot.core.scoring.auto.evidence.base import Evidence
from weakshot.core.scoring.auto.evidence.base_classes import BaseClasses
from weakshot.core.scoring.auto.evidence.captions import Captions, caption_words
from weakshot.core.scoring.auto.evidence.look_alikes import LookAlikes
from weakshot.core.scoring.auto.evidence.membership import NAME, Membership
from weakshot.core.scoring.auto.evidence.names import NameFits
from weakshot.core.scoring.auto.evidence.other_meanings import OtherMeanings
from weakshot.core.scoring.auto.evidence.probe import Probe
from weakshot.core.scoring.auto.evidence.rivals import Rivals
from weakshot.core.scoring.auto.parts import deal_parts
from weakshot.core.scoring.auto.rows import NO_CLASS, UNKNOWN, Labelling
from weakshot.data_pipes.loader.features import FeatureStore, UnitRows
from weakshot.data_pipes.samples import Samples
from weakshot.distributed.tasks.auto import ClosenessTask, PartInputs, find_bursts
from weakshot.distributed.tasks.graphs import NeighbourFiles
from weakshot.distributed.tasks.rows import LocalRows, Selection
from weakshot.distributed.workers.base import Workers
from weakshot.jobs.config import Config
from weakshot.jobs.inputs.class_texts import spoken
from weakshot.jobs.pipeline import Splits
from weakshot.jobs.stages.scores import unit_rows
from weakshot.jobs.stages.words.names import LOOK


@dataclass(frozen=True)
class Inputs:
    """One scoring's data. Its rows are the web images and then the clean ones."""

    workers: Workers
    splits: Splits
    config: Config
    stores: dict[str, FeatureStore]
    """The features of the web set, and of the clean and base sets if there are any."""
    neighbours: NeighbourFiles
    without: Collection[str] = ()
    """The kinds of evidence to leave out."""

    @cached_property
    def judged(self) -> dict[str, FeatureStore]:
        """The stores that hold the rows."""
        return {role: store for role, store in self.stores.items() if role != "base"}

    @cached_property
    def classes(self) -> list[str]:
        return sorted({name for store in self.judged.values() for name in store.classes})

    @cached_property
    def leaders(self) -> Tensor:
        """[web]: the first row of each web row's burst."""
        return find_bursts(self.workers, self.neighbours, self.stores["web"].class_rows())

    def cohesions(self) -> Tensor:
        """[C]: the `cohesion` of each class's web images, or NaN if it has none."""
        web = self.stores["web"]
        found = {
            name: cohesion(torch.from_numpy(web.file.read(rows[: CONSTANTS.cohesion_rows])))
            for name, rows in zip(web.classes, web.class_rows(), strict=True)
        }
        return torch.tensor([found.get(name, torch.nan) for name in self.classes])

    def misnamed(self) -> Tensor:
        """[C]: a mask of the classes whose name was not used, though others' were."""
        about = self.splits.views.about if self.splits.views else {}
        unused = {*about["unused"]} if about.get("used") else set()
        return torch.tensor([name in unused for name in self.classes])

    def parts(self, data: Labelling) -> list[tuple[Tensor, PartInputs]]:
        """Return each part's rows, and what the model is given of them."""
        data, seed, cpu = data.counting_once(self.leaders), self.config.seed, torch.device("cpu")
        evidence, folds = self._evidence(data), data.folds(generator(seed, "folds"))
        return [
            (
                rows,
                PartInputs(
                    self._selection(rows.numpy()),
                    data.take(rows, cpu),
                    folds[rows],
                    [kind.take(rows) for kind in evidence],
                    owned,
                ),
            )
            for rows, owned in deal_parts(data, seed)
        ]

    def labelling(self, doubtful: np.ndarray | None = None) -> Labelling:
        """Collect what is given and known of each row's class.

        The clean rows of the mask `doubtful` are neither learnt from nor believed.
        """
        splits, stores, classes = self.splits, self.judged, self.classes
        web, numbers = stores["web"], {name: number for number, name in enumerate(classes)}
        labels = np.concatenate([store.labels(classes) for store in stores.values()])
        groups = np.concatenate([splits.groups_of(role, store) for role, store in stores.items()])
        known, silent = labels.copy(), np.ones(len(labels), bool)
        known[: len(web)], silent[: len(web)] = UNKNOWN, web.among(splits.withheld)
        # A picture among the clean ones counts once, and fixes the class of its web copies.
        pictures, firsts = np.unique(groups[len(web) :], return_index=True)
        if doubtful is not None:
            pictures, firsts = pictures[~doubtful[firsts]], firsts[~doubtful[firsts]]
        silent[len(web) + firsts] = False
        copies = np.flatnonzero(np.isin(groups[: len(web)], pictures))
        known[copies] = labels[len(web) + firsts[np.searchsorted(pictures, groups[copies])]]
        silent[copies] = True
        reviewed = web.rows_at(list(splits.verified))
        known[reviewed] = [numbers.get(name or "", NO_CLASS) for name in splits.verified.values()]
        columns = {"labels": labels, "known": known, "silent": silent, "groups": groups}
        tensors = {name: torch.from_numpy(values) for name, values in columns.items()}
        other = numbers.get(self.config.other or "")
        return Labelling(len(classes), len(web), other=other, **tensors)

    def _evidence(self, data: Labelling) -> list[Evidence]:
        """Return the kinds of evidence that apply."""
        views, names = self._views
        closeness = self._closeness(data)
        kinds = {
            "base": self._base,
            "probe": Probe(),
            "anchors": Anchors(),
            "other-meanings": None if closeness is None else OtherMeanings(closeness, bool(names)),
            "look-alikes": LookAlikes(by_verified=not names),
            "membership": Membership(views) if views else None,
            "captions": self._captions(data),
            "rivals": Rivals(names) if names else None,
        }
        if unknown := {*self.without} - kinds.keys():
            raise UsageError(f"{some(unknown)} is no evidence. Choose from {some(kinds)}.")
        return [kind for name, kind in kinds.items() if kind and name not in self.without]

    @cached_property
    def _centre(self) -> np.ndarray:
        web = self.stores["web"]
        return web.balanced_mean(self.labelling().noisy[: len(web)].numpy())

    def _units(self, store: FeatureStore) -> UnitRows:
        return UnitRows(store.file, self._centre * self.config.features.centre)

    def _selection(self, rows: np.ndarray) -> Selection:
        selection, first = [], 0
        for store in self.judged.values():
            chosen = rows[(rows >= first) & (rows < first + len(store))] - first
            is_whole = len(chosen) == len(store)
            selection.append((self._units(store), range(len(store)) if is_whole else chosen))
            first += len(store)
        return selection

    @cached_property
    def _views(self) -> tuple[dict[str, Tensor], NameFits | None]:
        """The text model's views of the rows, and its names' fits, where it has them."""
        if self.splits.views is None:
            return {}, None
        table = self.splits.views.of(*self.judged.values())
        look, fit, rival_fit = (
            torch.tensor(table[name].to_numpy()).float() for name in (LOOK, NAME, "rival_fit")
        )
        if not fit.isfinite().any():
            return {LOOK: look}, None
        rivals = torch.tensor(Samples(pa.table({"label": table["rival"]})).labels(self.classes))
        return {LOOK: look, NAME: fit}, NameFits(fit, rivals, rival_fit)

    def _captions(self, data: Labelling) -> Captions | None:
        if self.splits.captions is None:
            return None
        texts = self.splits.captions.of(*self.judged.values())["caption"].fill_null("").to_pylist()
        return Captions(caption_words(texts, data.labels.tolist(), [*map(spoken, self.classes)]))

    def _closeness(self, data: Labelling) -> Tensor | None:
        """[N]: each row's closeness to its class's verified images. None if no class has any."""
        web, shots = self.stores["web"], {}
        verified = (data.shots | (data.reviewed & (data.known == data.labels))).nonzero()[:, 0]
        labels = data.labels[verified]
        for rows in web.class_rows():
            class_shots = verified[labels == data.labels[rows.start]]
            if len(class_shots) and len(rows) > 1:
                shots[rows] = (
                    class_shots[class_shots >= data.web] - data.web,
                    class_shots[class_shots < data.web],
                )
        if not shots:
            return None
        units = {role: unit_rows(self.config, store, web) for role, store in self.judged.items()}
        task = ClosenessTask(units["web"], units.get("clean"), shots, self.neighbours)
        return task.spread(self.workers, data.web, len(data.labels))

    @cached_property
    def _base(self) -> BaseClasses | None:
        if (base := self.stores.get("base")) is None:
            return None
        is_novel = torch.tensor([name not in self.stores["web"].classes for name in base.classes])
        labels = torch.from_numpy(base.labels(base.classes))
        return BaseClasses(LocalRows([(self._units(base), range(len(base)))]), labels, is_novel)
