"""The SimNet stages: warm up a backbone, fit the head on its features, then fine-tune both."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from weakshot.core.models.classifier import Network
from weakshot.core.models.simnet import SimNetHead
from weakshot.core.objectives.similarity import Similarity
from weakshot.core.settings import SimNetSettings
from weakshot.data_pipes.loader.features import pooled_mean
from weakshot.data_pipes.loader.samplers import ClassBatches, steps_for
from weakshot.data_pipes.loader.streams import Column, Images, Stream
from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.store import Artifact
from weakshot.data_pipes.storage.weights import load_head
from weakshot.jobs.config import Config
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.stages.classifier import Trained, warm_up
from weakshot.jobs.stages.embed import embed
from weakshot.jobs.stages.training import augmented, manifest_of, trainable_backbone, training_stage


def train_simnet(context: RunContext, splits: Splits, config: Config) -> Trained:
    """Train SimNet on the base set's pairs. Only with `finetune` does it get its own backbone."""
    backbone = splits.backbone
    if config.finetune and config.simnet.warmup != "none":
        backbone = warm_up(context, splits, config, config.simnet.warmup)
    head = _fit_head(context, splits, config, backbone)
    if not (config.finetune and config.simnet.epochs):
        return Trained(backbone, head)
    assert backbone is not None
    tuned = _finetune(context, splits, config, backbone, head)
    return Trained(tuned, tuned)


def _fit_head(
    context: RunContext, splits: Splits, config: Config, backbone: Artifact | None
) -> Artifact:
    settings, seed = _relevant(config.simnet), config.seed
    assert config.simnet.head_steps is not None
    stores = {
        role: embed(context, splits, config, role, backbone, "warmed up")
        for role in ("base", "web")
    }

    def build() -> Similarity:
        centre = torch.from_numpy(pooled_mean(list(stores.values())))
        head = SimNetHead(centre, settings.hidden)
        if settings.init == "distance":
            head.start_as_distance()
        return Similarity(Network(None, head), settings, seed)

    return training_stage(
        context,
        config,
        "fit SimNet head",
        (
            replace(settings, backbone_lr=0),
            [store.fingerprint for store in stores.values()],
            splits.withheld.tolist(),
            config.engine.precision,
        ),
        build=build,
        keep="simnet",
        streams=_streams(
            splits, config, {role: (store, store.file) for role, store in stores.items()}, "head"
        ),
        samples={"base": [stores["base"]], "novel": [stores["web"]]},
        steps=config.simnet.head_steps,
        backbone=None,
    )


def _finetune(
    context: RunContext, splits: Splits, config: Config, backbone: Artifact, head: Artifact
) -> Artifact:
    settings = _relevant(config.simnet)
    sets = {role: manifest_of(splits, role) for role in ("base", "web")}
    inputs = {role: (images, augmented(config, images, role)) for role, images in sets.items()}
    streams = _streams(splits, config, inputs, "images")

    def build() -> Similarity:
        network = Network(
            trainable_backbone(backbone.path, config.network),
            SimNetHead.restore(load_head(head.path)),
        )
        return Similarity(network, settings, config.seed)

    return training_stage(
        context,
        config,
        "fine-tune SimNet",
        (settings, head.fingerprint),
        build=build,
        keep="simnet",
        streams=streams,
        samples={"base": [sets["base"]], "novel": [sets["web"]]},
        steps=steps_for(config.simnet.epochs, streams["base"].sampler),
        backbone=backbone,
    )


def _streams(
    splits: Splits,
    config: Config,
    sets: Mapping[str, tuple[Samples, Images | Column]],
    purpose: str,
) -> dict[str, Stream]:
    """Return the stream of base batches and, for the adversarial loss, that of web batches."""
    settings, streams = config.simnet, {}
    for name, role in (("base", "base"), ("novel", "web"))[: 1 + settings.adversarial]:
        samples, inputs = sets[role]
        labels = samples.labels(samples.classes)
        if role == "web":
            labels[samples.among(splits.withheld)] = -1
        sampler = ClassBatches(
            labels,
            settings.batch_size,
            settings.classes_per_batch,
            config.seed,
            f"{name} {purpose}",
        )
        streams[name] = Stream(inputs, labels, sampler)
    return streams


def _relevant(settings: SimNetSettings) -> SimNetSettings:
    """Blank the settings that reach a stage through its inputs or its step count."""
    return replace(settings, head_steps=0, epochs=0, warmup="none", warmup_epochs=1, warmup_lr=0)
