from dataclasses import replace

import pytest

from weakshot.core.models.backbones import BackboneSpec
from weakshot.core.settings import NetworkSettings, TrainSettings
from weakshot.jobs.config import Config
from weakshot.jobs.pipeline.schedules import for_finetuning

RESNET = BackboneSpec("resnet18", 32, 1, [0.5] * 3, [0.25] * 3, {}, 512)


def chosen(images, **settings):
    config = replace(Config(), finetune=True, **settings)
    train = for_finetuning(config, {"web": range(images)}, RESNET).train
    return train.batch_size, train.backbone_lr


@pytest.mark.parametrize("workers", [1, 64])
def test_the_batch_and_its_rate_follow_the_data_and_not_the_workers(workers):
    found = [chosen(images, workers=workers) for images in (10, 32_767, 100_000, 10_000_000)]
    assert found == [(64, 3e-4), (64, 3e-4), (256, 6e-4), (4096, 2.4e-3)]


def test_what_the_user_chose_is_not_scaled():
    assert chosen(10**6, train=TrainSettings(batch_size=512)) == (512, 3e-4)
    assert chosen(10**6, train=TrainSettings(backbone_lr=1e-4)) == (64, 1e-4)
    assert chosen(10**6, network=NetworkSettings(batch_statistics=True)) == (64, 3e-4)
