import json

import pytest
import timm
import torch
from safetensors.torch import save_file

from weakshot.core.backbones import build_backbone, find_backbone
from weakshot.core.errors import UsageError


def scratch(name, size=32):
    return build_backbone(find_backbone(name, image_size=size, pretrained=False))


@pytest.fixture
def timm_folder(tmp_path):
    net = timm.create_model("test_resnet").eval()
    save_file(net.state_dict(), tmp_path / "model.safetensors")
    config = {
        "architecture": "test_resnet",
        "pretrained_cfg": {"mean": [0.1, 0.2, 0.3], "std": [1, 2, 4]},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path, net


def test_a_timm_folder_gives_timms_own_features(timm_folder):
    folder, net = timm_folder
    backbone = build_backbone(find_backbone(str(folder), image_size=40, pretrained=True))
    images = torch.randint(256, (2, 3, 40, 40), dtype=torch.uint8)
    mean, std = torch.tensor([[0.1, 0.2, 0.3], [1, 2, 4]])[..., None, None]
    wanted = net.forward_head(net.forward_features((images / 255 - mean) / std), pre_logits=True)
    torch.testing.assert_close(backbone(images), wanted)
    assert backbone.spec.width == wanted.shape[1]


def test_damaged_weights_are_named(timm_folder):
    (timm_folder[0] / "model.safetensors").write_text("version https://git-lfs")
    with pytest.raises(UsageError, match=r"model\.safetensors does not hold test_resnet weights"):
        build_backbone(find_backbone(str(timm_folder[0]), image_size=32, pretrained=True))


@pytest.mark.parametrize("batch_statistics", [False, True])
def test_features_ignore_batch_mates_unless_asked(batch_statistics):
    backbone = scratch("test_resnet")
    backbone.batch_statistics = batch_statistics
    images = torch.randint(256, (6, 3, 32, 32), dtype=torch.uint8)
    same = torch.allclose(backbone.train()(images)[:3], backbone(images[:3]), atol=1e-5)
    assert same != batch_statistics


def test_a_transformer_is_built_for_the_image_size():
    backbone = scratch("test_vit", 48)
    assert backbone(torch.zeros(2, 3, 48, 48, dtype=torch.uint8)).shape == (2, backbone.spec.width)


@pytest.mark.parametrize("name", ["resnet18.typo", "no_such_net", "some/folder"])
def test_an_unknown_backbone_gets_suggestions(name):
    with pytest.raises(UsageError, match=r"neither a timm model.*Try resnet18\."):
        find_backbone(name, image_size=None, pretrained=True)
