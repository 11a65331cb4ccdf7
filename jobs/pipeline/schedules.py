"""The automatic settings of training, which follow from the method and the size of the data."""

from dataclasses import replace

from weakshot.core.models.backbones import BackboneSpec
from weakshot.core.settings import CONVNET_RATE, TRANSFORMER_RATE, HeadKind
from weakshot.jobs.config import Config
from weakshot.jobs.pipeline.splits import Splits, training_roles

BATCH_SIZE = 64
"""It fits a ResNet-50 at 224 px on any GPU, and the default rates suit it."""
MAX_HEAD_BATCH = 4096
FINETUNE_EPOCHS = 10
MIN_HEAD_EPOCHS = 3
MIN_HEAD_STEPS = 1000
"""A head needs about this many steps to converge, however small its set."""
MIN_SIMNET_STEPS = 300
SIMNET_STEPS_PER_CLASS = 5


def is_delicate(config: Config, spec: BackboneSpec) -> bool:
    """Whether the backbone is a pretrained transformer, which fine-tuning easily spoils."""
    return config.network.pretrained and spec.is_transformer


def with_rates(config: Config, spec: BackboneSpec) -> Config:
    """Fill in the backbone's learning rates that the user did not give."""
    rate = TRANSFORMER_RATE if is_delicate(config, spec) else CONVNET_RATE
    train, simnet = config.train, config.simnet
    if train.backbone_lr is None:
        train = replace(train, backbone_lr=rate)
    if simnet.backbone_lr is None:
        simnet = replace(simnet, backbone_lr=round(rate / 10, 12))
    if simnet.warmup_lr is None:
        simnet = replace(simnet, warmup_lr=rate)
    return replace(config, train=train, simnet=simnet)


def fit_to_data(config: Config, sets: Splits, classifier: HeadKind) -> Config:
    """Fill in the batch size, epochs, head and SimNet steps that the user did not give.

    `classifier` is the method's default head, which applies only on frozen features.
    """
    images = sum(len(sets[role]) for role in training_roles(config, sets))
    if config.finetune:
        batch = config.train.batch_size or BATCH_SIZE
        epochs, classifier = FINETUNE_EPOCHS, "linear"
    else:
        # A step of a head is mostly overhead, so a large set gets large batches, not more steps.
        wanted = min(MAX_HEAD_BATCH, max(BATCH_SIZE, images // MIN_HEAD_STEPS))
        batch = config.train.batch_size or 1 << (wanted.bit_length() - 1)
        epochs = max(MIN_HEAD_EPOCHS, -(-MIN_HEAD_STEPS * min(images, batch) // images))
    train = replace(
        config.train, batch_size=batch, classifier=config.train.classifier or classifier
    )
    config = replace(config, epochs=config.epochs or epochs, train=train)
    if config.simnet.head_steps is None and "base" in sets:
        steps = max(MIN_SIMNET_STEPS, SIMNET_STEPS_PER_CLASS * len(sets["base"].classes))
        config = replace(config, simnet=replace(config.simnet, head_steps=steps))
    return config
