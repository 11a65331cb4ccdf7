"""The automatic lengths of training, which follow from the size of the data."""

from collections.abc import Mapping
from dataclasses import replace

from weakshot.data_pipes.samples import Samples
from weakshot.jobs.config import Config
from weakshot.jobs.inputs import training_roles

FINETUNE_EPOCHS = 10
LEAST_HEAD_EPOCHS = 3
LEAST_HEAD_STEPS = 1000
LEAST_SIMNET_STEPS = 300
SIMNET_STEPS_PER_CLASS = 5


def fit_to_data(config: Config, sets: Mapping[str, Samples]) -> Config:
    if config.epochs is None:
        images = sum(len(sets[role]) for role in training_roles(config, sets))
        enough = -(-LEAST_HEAD_STEPS * min(images, config.train.batch_size) // images)
        epochs = FINETUNE_EPOCHS if config.finetune else max(LEAST_HEAD_EPOCHS, enough)
        config = replace(config, epochs=epochs)
    if config.simnet.head_steps is None and "base" in sets:
        steps = max(LEAST_SIMNET_STEPS, SIMNET_STEPS_PER_CLASS * len(sets["base"].classes))
        config = replace(config, simnet=replace(config.simnet, head_steps=steps))
    return config
