"""The automatic settings of training, which follow from the method and the size of the data."""

import math
from dataclasses import replace

from weakshot.core.models.backbones import BackboneSpec
from weakshot.core.settings import CONVNET_RATE, TRANSFORMER_RATE, HeadKind
from weakshot.jobs.config import Config
from weakshot.jobs.pipeline.splits import Splits, training_roles

BATCH_SIZE = 64
"""The smallest default batch, which the default rates suit."""
MAX_BATCH = 4096
"""Larger ones lose accuracy on ImageNet (Goyal et al., 2017, put the limit at 8,192)."""
MIN_EPOCH_STEPS = 256
"""Fine-tuning takes a larger batch only while an epoch keeps this many steps."""
FINETUNE_EPOCHS = 10
MIN_HEAD_EPOCHS = 3
MIN_HEAD_STEPS = 1000
"""A head needs about this many steps to converge, however small its set."""
MIN_SIMNET_STEPS = 300
SIMNET_STEPS_PER_CLASS = 5


def is_delicate(config: Config, spec: BackboneSpec) -> bool:
    """Whether the backbone is a pretrained transformer, which fine-tuning easily spoils."""
    return config.network.pretrained and spec.is_transformer


def _batch_for(images: int, steps: int) -> int:
    """Return the largest power of two that leaves an epoch `steps`, within the limits."""
    return 1 << (min(MAX_BATCH, max(BATCH_SIZE, images // steps)).bit_length() - 1)


def _training_images(config: Config, sets: Splits) -> int:
    return sum(len(sets[role]) for role in training_roles(config, sets))


def for_finetuning(config: Config, sets: Splits, spec: BackboneSpec) -> Config:
    """Fill in the batch size and the backbone's learning rates that the user did not give.

    A batch that grows with the data takes the rate with it, by the square root, as suits AdamW
    (Malladi et al., 2022). The number of workers plays no part.
    """
    usual = rate = TRANSFORMER_RATE if is_delicate(config, spec) else CONVNET_RATE
    if config.train.batch_size is None:
        batch = _batch_for(_training_images(config, sets), MIN_EPOCH_STEPS)
        # A rate of the user's was chosen for some batch size, which must then stay. And with batch
        # statistics, a large batch could not go through the device in turns.
        if config.train.backbone_lr is not None or config.network.batch_statistics:
            batch = BATCH_SIZE
        config = replace(config, train=replace(config.train, batch_size=batch))
        rate = float(f"{usual * math.sqrt(batch / BATCH_SIZE):.2g}")
    train, simnet = config.train, config.simnet
    if train.backbone_lr is None:
        train = replace(train, backbone_lr=rate)
    if simnet.backbone_lr is None:
        simnet = replace(simnet, backbone_lr=round(usual / 10, 12))
    if simnet.warmup_lr is None:
        simnet = replace(simnet, warmup_lr=rate)
    return replace(config, train=train, simnet=simnet)


def fit_to_data(config: Config, sets: Splits, classifier: HeadKind) -> Config:
    """Fill in the batch size, epochs, head and SimNet steps that the user did not give.

    `classifier` is the method's default head, which applies only on frozen features.
    """
    images = _training_images(config, sets)
    if config.finetune:
        batch = config.train.batch_size or BATCH_SIZE
        epochs, classifier = FINETUNE_EPOCHS, "linear"
    else:
        # A step of a head is mostly overhead, so a large set gets large batches, not more steps.
        batch = config.train.batch_size or _batch_for(images, MIN_HEAD_STEPS)
        epochs = max(MIN_HEAD_EPOCHS, -(-MIN_HEAD_STEPS * min(images, batch) // images))
    train = replace(
        config.train, batch_size=batch, classifier=config.train.classifier or classifier
    )
    config = replace(config, epochs=config.epochs or epochs, train=train)
    if config.simnet.head_steps is None and "base" in sets:
        steps = max(MIN_SIMNET_STEPS, SIMNET_STEPS_PER_CLASS * len(sets["base"].classes))
        config = replace(config, simnet=replace(config.simnet, head_steps=steps))
    return config
