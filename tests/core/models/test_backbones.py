import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from weakshot.core.errors import UsageError
from weakshot.core.models.backbones import build_backbone, find_backbone
from weakshot.core.models.backbones.folding import fold_norms
from weakshot.data_pipes.storage.weights import load_backbone, save_network


def scratch(name, size=32):
    return build_backbone(find_backbone(name, image_size=size, pretrained=False))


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


@pytest.mark.parametrize("name", ["resnet18.typo", "no_such_net", "./some/folder"])
def test_an_unknown_backbone_gets_suggestions(name):
    with pytest.raises(UsageError, match=r"neither a timm model.*Try resnet18\."):
        find_backbone(name, image_size=None, pretrained=True)


TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT = TOWER | {"image_size": 32, "patch_size": 8}
TRANSFORMERS = {
    "Dinov2Model": (VIT, lambda m, x: m(x).pooler_output),
    "ViTForImageClassification": (
        VIT,
        lambda m, x: m.vit(x, interpolate_pos_encoding=True).last_hidden_state[:, 0],
    ),
    "ResNetForImageClassification": (
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        lambda m, x: m.resnet(x).pooler_output.flatten(1),
    ),
    "CLIPModel": (
        {"vision_config": VIT, "text_config": TOWER},
        lambda m, x: m.vision_model(x, interpolate_pos_encoding=True).pooler_output,
    ),
}


def transformers_folder(folder, name, options):
    kind = getattr(pytest.importorskip("transformers"), name)
    model = kind(kind.config_class(**options)).eval()
    model.save_pretrained(folder)
    processor = {"image_mean": [0.1, 0.2, 0.3], "image_std": [1, 2, 4], "crop_size": 32}
    processor["size"] = {"shortest_edge": 40}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return model


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformers_folder_gives_the_models_own_features_and_is_stored_whole(name, tmp_path):
    options, features = TRANSFORMERS[name]
    model = transformers_folder(tmp_path, name, options)
    loaded_spec = find_backbone(str(tmp_path), image_size=None, pretrained=True).spec
    assert (loaded_spec.image_size, loaded_spec.crop) == (32, 0.8)
    backbone = build_backbone(find_backbone(str(tmp_path), image_size=48, pretrained=True))
    save_network(tmp_path / "kept", backbone.state_dict(prefix="backbone."), backbone.spec)
    images = torch.randint(256, (2, 3, 48, 48), dtype=torch.uint8)
    mean, std = torch.tensor([[0.1, 0.2, 0.3], [1, 2, 4]])[..., None, None]
    wanted = features(model, (images / 255 - mean) / std)
    torch.testing.assert_close(load_backbone(tmp_path / "kept")(images), wanted, atol=1e-4, rtol=0)


def test_a_transformers_model_without_images_or_weights_is_refused(tmp_path):
    def build():
        return build_backbone(find_backbone(str(tmp_path), image_size=32, pretrained=True))

    transformers_folder(tmp_path, "BertModel", TOWER | {"vocab_size": 8})
    with pytest.raises(UsageError, match="takes no images"):
        build()
    transformers_folder(tmp_path, "Dinov2Model", VIT)
    save_file({"other": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match="does not hold dinov2 weights"):
        build()
    (tmp_path / "config.json").write_text('{"model_type": "home-made", "auto_map": {}}')
    with pytest.raises(UsageError, match="own code is never run"):
        build()


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_byobnet"])
def test_folded_norms_give_the_same_features_gradients_and_names(name):
    plain = scratch(name).double()
    for key, value in plain.state_dict().items():
        if value.ndim == 1:
            value.uniform_(0.5, 1.5) if key.endswith(("var", "weight")) else value.normal_(0, 0.1)
    folded = copy.deepcopy(plain)
    norms = sum(isinstance(module, torch.nn.BatchNorm2d) for module in plain.modules())
    assert folded.fold_norms() == norms > 0
    images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    results = []
    for backbone in (plain, folded):
        features = backbone.train()(images)
        gradients = torch.autograd.grad(features.square().sum(), [*backbone.parameters()])
        results.append((features, gradients, backbone.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "wiring",
    [
        lambda conv, norm, x: norm(y := conv(x)) + y,
        lambda conv, norm, x: norm(conv(x).relu_()),
        lambda conv, norm, x: conv(norm(conv(x))),
        lambda conv, norm, x: norm(conv(x)) + norm(x),
    ],
)
def test_a_norm_is_left_alone_unless_it_and_its_convolution_serve_only_each_other(wiring):
    net = torch.nn.ModuleList([torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3)]).eval()
    net.forward = lambda x: wiring(*net, x)
    assert fold_norms(net, torch.zeros(1, 3, 4, 4)) == 0


def shard(folder):
    """Replace model.safetensors by two shards and their index, as `save_pretrained` names them."""
    state, shards = load_file(folder / "model.safetensors"), {}
    for number in (1, 2):
        names, file = [*state][number - 1 :: 2], f"model-0000{number}-of-00002.safetensors"
        save_file({name: state[name] for name in names}, folder / file, {"format": "pt"})
        shards |= dict.fromkeys(names, file)
    index = {"metadata": {}, "weight_map": shards}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_sharded_weights_give_the_same_backbone(library, timm_folder):
    folder, _ = timm_folder
    if library == "transformers":
        transformers_folder(folder, "Dinov2Model", VIT)

    def state():
        found = find_backbone(str(folder), image_size=32, pretrained=True)
        return build_backbone(found).state_dict()

    whole = state()
    shard(folder)
    torch.testing.assert_close(state(), whole, rtol=0, atol=0)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(UsageError, match="has no model-00002-of-00002"):
        state()


@pytest.mark.parametrize("name", ["weights.bin", "../model.safetensors"])
def test_an_index_may_name_only_safetensors_beside_it(timm_folder, name):
    shard(folder := timm_folder[0])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(UsageError, match=r"must name \.safetensors files"):
        find_backbone(str(folder), image_size=32, pretrained=True)
