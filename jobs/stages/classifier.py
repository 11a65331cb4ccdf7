"""The classifier stage: a head on stored features or, with --finetune, the whole network."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from weakshot.core.models.classifier import ClassifierHead, Network
from weakshot.core.models.simnet import SimNetHead
from weakshot.core.objectives.base import Objective
from weakshot.core.objectives.classification import Classification
from weakshot.core.objectives.losses import class_balance
from weakshot.core.settings import TrainSettings
from weakshot.data_pipes.loader.features import FeatureStore, JoinedFeatures, pooled_mean
from weakshot.data_pipes.loader.samplers import Windows, steps_for
from weakshot.data_pipes.loader.streams import Column, Stream, epochs_over
from weakshot.data_pipes.manifest import join
from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.store import Artifact
from weakshot.data_pipes.storage.weights import load_backbone, load_head, load_spec
from weakshot.jobs.config import Config
from weakshot.jobs.pipeline import RunContext, Splits, training_roles
from weakshot.jobs.pipeline.schedules import fit_to_data, is_delicate
from weakshot.jobs.stages.embed import embed, pca_of
from weakshot.jobs.stages.scores import Scores
from weakshot.jobs.stages.training import augmented, manifest_of, trainable_backbone, training_stage


@dataclass(frozen=True)
class Trained:
    """A network in the store. With a frozen backbone, its two parts are different artifacts."""

    backbone: Artifact | None
    head: Artifact


@dataclass(frozen=True)
class TrainedClassifier(Trained):
    """A trained network, with the `classes` of its outputs in order."""

    classes: list[str]
    pca: Artifact | None = None
    """What stands between the backbone and the head."""


@dataclass(frozen=True)
class Guidance:
    """What a method adds to plain training."""

    weights: Scores | None = None
    """The web images' loss weights and training labels. None trusts every given label."""
    simnet: Trained | None = None
    """Its similarities regularise the features (Eq. 3)."""
    by_class: bool = False
    """Whether each class's weights are divided by their sum, as in SimNoiPro's Eq. 7."""
    doubtful: tuple[int, ...] = ()
    """The ids of the clean images that are probably mislabeled, and do not train."""
    scale: float | None = None
    """The scale of a cosine classifier, if not the usual one. It must follow from `weights`."""
    lean: float = 0
    """How far that classifier leans towards `Splits.zero_shot`. It must follow from them too."""

    def barred(self, splits: Splits, role: str, samples: Samples) -> np.ndarray:
        """Return the mask [N] of the role's `samples` that must not train."""
        ids = {"web": splits.withheld, "clean": self.doubtful}.get(role, ())
        return samples.among(np.array(ids, np.int64))


def train_classifier(
    context: RunContext, splits: Splits, config: Config, guidance: Guidance | None = None
) -> TrainedClassifier:
    """Train on the web and clean sets, and with `generalized` on the base set too.

    `config` must be complete. Without `guidance`, every image that is not withheld has weight 1.
    """
    plan = ClassifierPlan.of(config, splits, guidance or Guidance())
    train = _finetune if config.finetune else _fit_head
    return train(context, splits, config, "train classifier", plan)


def warm_up(context: RunContext, splits: Splits, config: Config, role: str) -> Artifact | None:
    """Fine-tune a plain classifier of one set, and return its backbone for SimNet to start from."""
    simnet = config.simnet
    # Its own rate, so that tuning the classifier's does not redo SimNet.
    settings = replace(config.train, backbone_lr=simnet.warmup_lr)
    plan = ClassifierPlan([role], settings, simnet.warmup_epochs, False, Guidance())
    return _finetune(context, splits, config, "warm up", plan).backbone


@dataclass(frozen=True)
class ClassifierPlan:
    """What one classifier trains on, and how. `balanced` gives every class the same weight."""

    roles: list[str]
    settings: TrainSettings
    epochs: int
    balanced: bool
    guidance: Guidance

    @classmethod
    def of(cls, config: Config, splits: Splits, guidance: Guidance) -> "ClassifierPlan":
        """Return the plan of a run's own classifier."""
        assert config.epochs is not None
        settings = config.train if config.finetune else replace(config.train, backbone_lr=0)
        roles = training_roles(config, splits)
        return cls(roles, settings, config.epochs, config.generalized, guidance)

    def targets(
        self, splits: Splits, sets: Sequence[Samples]
    ) -> tuple[list[str], np.ndarray, np.ndarray]:
        """Return the classes, and the labels [N] and weights [N] of the sets laid end to end."""
        classes = sorted({name for role in self.roles for name in splits[role].classes})
        scores = self.guidance.weights
        all_labels, all_weights = [], []
        for role, samples in zip(self.roles, sets, strict=True):
            scored = scores if role == "web" else None
            all_labels.append(
                scored.labels_of(samples, classes) if scored else samples.labels(classes)
            )
            weight = scored.weights_of(samples) if scored else np.ones(len(samples))
            all_weights.append(weight * ~self.guidance.barred(splits, role, samples))
        labels, weights = np.concatenate(all_labels), np.concatenate(all_weights)
        targets = torch.from_numpy(labels)
        if self.guidance.by_class:
            weights = class_balance(targets, torch.from_numpy(weights)).numpy()
        elif self.balanced:
            weights = weights * class_balance(targets, torch.ones(len(labels))).numpy()
        return classes, labels, weights.astype(np.float32)

    def depends(self, splits: Splits) -> object:
        scores = self.guidance.weights
        weights = (self.balanced, self.guidance.by_class, scores and scores.fingerprint)
        return self.settings, weights, splits.withheld.tolist()

    def train_on_features(
        self,
        context: RunContext,
        config: Config,
        title: str,
        depends: object,
        build: Callable[[], Objective],
        stores: list[FeatureStore],
        targets: tuple[np.ndarray, np.ndarray],
    ) -> Artifact:
        """Train the head that `build` makes on the stores' rows, with their labels and weights."""
        (labels, weights), settings = targets, self.settings
        assert settings.batch_size is not None
        sampler = Windows(len(labels), settings.batch_size, config.seed)
        features = JoinedFeatures([(store, store) for store in stores])
        return training_stage(
            context,
            config,
            title,
            depends,
            build=build,
            keep="classifier",
            streams={"train": Stream(features, labels, sampler, {"weights": weights})},
            samples={"train": stores},
            steps=0 if settings.classifier == "prototype" else steps_for(self.epochs, sampler),
            backbone=None,
        )


def _fit_head(
    context: RunContext, splits: Splits, config: Config, title: str, plan: ClassifierPlan
) -> TrainedClassifier:
    settings, centred = plan.settings, config.features.centre
    stores = [embed(context, splits, config, role) for role in plan.roles]
    classes, labels, weights = plan.targets(splits, stores)
    scale, share, withheld = plan.guidance.scale, plan.guidance.lean, splits.withheld
    zero_shot = splits.zero_shot if share else None

    def build() -> Classification:
        centre = torch.from_numpy(pooled_mean(stores) * centred)
        if settings.classifier == "linear":
            head = ClassifierHead(len(centre), len(classes), centre)
        else:
            lean = None
            if zero_shot is not None:
                lean = share * zero_shot.directions(stores[0], withheld, centre, classes)
            head = ClassifierHead(
                len(centre), len(classes), centre, cosine=True, scale=scale, lean=lean
            )
            head.start_from_prototypes(chunks_with(stores, labels, weights))
        return Classification(Network(None, head), settings)

    depends = (plan.depends(splits), centred, [store.fingerprint for store in stores])
    head = plan.train_on_features(context, config, title, depends, build, stores, (labels, weights))
    return TrainedClassifier(splits.backbone, head, classes, pca_of(context, splits, config))


def chunks_with(stores: list[FeatureStore], *columns: np.ndarray) -> Iterator[Any]:
    """Yield the stores' features a chunk at a time, each with its rows of the columns."""
    first = 0
    for store in stores:
        for _, chunk in store.chunks():
            chunk_columns = (column[first : first + len(chunk)] for column in columns)
            yield tuple(map(torch.from_numpy, (chunk, *chunk_columns)))
            first += len(chunk)


def _finetune(
    context: RunContext, splits: Splits, config: Config, title: str, plan: ClassifierPlan
) -> TrainedClassifier:
    start, simnet = splits.backbone, plan.guidance.simnet
    assert start is not None
    assert plan.settings.batch_size is not None
    sets = [manifest_of(splits, role) for role in plan.roles]
    images = join(sets)
    classes, labels, weights = plan.targets(splits, sets)
    sampler = epochs_over(images, plan.settings.batch_size, config.seed)
    extras: dict[str, Column] = {"weights": weights}
    live = config.simtrans.graph_features == "live"
    graph = None
    if simnet is not None:
        graph = (simnet.head.fingerprint, replace(config.simtrans, weights=True))
        if not live:
            stores = [
                embed(context, splits, config, role, simnet.backbone, "SimNet")
                for role in plan.roles
            ]
            extras["simnet_features"] = JoinedFeatures(list(zip(stores, sets, strict=True)))

    spec = load_spec(start.path)
    probe = _probe(context, splits, config, title, plan) if is_delicate(config, spec) else None

    def build() -> Classification:
        head = ClassifierHead(spec.width, len(classes))
        if probe is not None:
            head = ClassifierHead.restore(load_head(probe.path)).train()
        classifier = Network(trainable_backbone(start.path, config.network), head)
        teacher = None if simnet is None else _teacher(simnet, live)
        return Classification(classifier, plan.settings, teacher, config.simtrans)

    trained = training_stage(
        context,
        config,
        title,
        (
            plan.depends(splits),
            images.fingerprint,
            graph,
            *([probe.fingerprint] if probe else []),
        ),
        build=build,
        keep="classifier",
        streams={"train": Stream(augmented(config, images, "train"), labels, sampler, extras)},
        samples={"train": [images]},
        steps=steps_for(plan.epochs, sampler),
        backbone=start,
    )
    return TrainedClassifier(trained, trained, classes)


def _probe(
    context: RunContext, splits: Splits, config: Config, title: str, plan: ClassifierPlan
) -> Artifact:
    """Train the head on frozen features first, so that fine-tuning starts from a good model.

    A head that starts at zero would distort the backbone while it learns (Kumar et al., 2022).
    """
    features = replace(config.features, pca=None)
    frozen = replace(config, finetune=False, epochs=None, train=TrainSettings(), features=features)
    frozen = fit_to_data(frozen, splits, "linear")
    assert frozen.epochs is not None
    plan = replace(plan, settings=frozen.train, epochs=frozen.epochs)
    return _fit_head(context, splits, frozen, f"{title} (head)", plan).head


def _teacher(simnet: Trained, live: bool) -> Network[SimNetHead]:
    """Load the SimNet of Eq. 3. It needs its backbone only if it embeds each batch `live`."""
    backbone = load_backbone(simnet.backbone.path) if live and simnet.backbone else None
    return Network(backbone, SimNetHead.restore(load_head(simnet.head.path)))
