import subprocess
import sys
import threading

import pytest
import torch
import transformers
from torch import nn

from weakshot.core.models.backbones import build_backbone, find_backbone
from weakshot.core.models.backbones.int8_vit import Int8Vit
from weakshot.core.ops.int8 import linear
from weakshot.core.ops.int8.linear import Int8Linear, Quantised

pytestmark = pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="it needs an x86 CPU")
SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "patch_size": 8}
SIZES |= {"image_size": 32}
CONFIGS = {
    "dinov2": lambda **more: transformers.Dinov2Config(**SIZES, **more),
    "siglip": lambda: transformers.SiglipVisionConfig(**SIZES, intermediate_size=96),
}


def error(got, wanted):
    return float((got - wanted).norm() / wanted.norm())


def backbone_of(config, folder, side=32):
    model = transformers.AutoModel.from_config(config)
    for name, value in model.named_parameters():  # As made, most are near 0 or exactly 1.
        is_gain = value.ndim == 1 and not name.endswith("bias")
        value.data = is_gain + torch.randn_like(value) * (0.3 if is_gain else 0.1)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    return build_backbone(find_backbone(str(folder), image_size=side, pretrained=True))


@pytest.mark.parametrize("width", [6, 64, 384])
def test_each_layer_is_near_its_float64_form(width):
    x, weight, bias = torch.randn(37, width), torch.randn(50, width) / width**0.5, torch.randn(50)
    norm = nn.LayerNorm(width).requires_grad_(False)
    norm.weight.normal_(), norm.bias.normal_()
    layer, total = Int8Linear(weight, bias), torch.ones(37, 50)
    wanted = norm(x).double() @ weight.double().T + bias
    assert error(layer(Quantised.normed(x, norm)), wanted) < 0.02
    layer.add_to(total, Quantised.of(norm(x)))
    assert error(total - 1, wanted) < 0.02
    same = Int8Linear(torch.eye(50), torch.zeros(50))
    assert error(same(layer.gelu(Quantised.normed(x, norm))), nn.functional.gelu(wanted)) < 0.03


def test_an_outlying_channel_does_not_drown_the_others():
    x, weight = torch.randn(20, 256), torch.randn(32, 256)
    x[:, 3], weight[:, 3] = 100, 0  # Unmixed, a level would be 0.8, and the error 23%.
    assert error(Int8Linear(weight, torch.zeros(32))(Quantised.of(x.clone())), x @ weight.T) < 0.12


def test_zeros_stay_zeros_and_a_very_negative_input_does_not_leak_through_gelu():
    layer = Int8Linear(torch.zeros(8, 8), torch.full((8,), -1000.0))
    hidden = layer.gelu(Quantised.of(torch.zeros(2, 8)))
    assert Int8Linear(torch.eye(8), torch.zeros(8))(hidden).abs().max() < 0.02


def test_a_processor_without_vnni_computes_the_same_sums():
    script = """
import torch
torch.cpu._is_vnni_supported = lambda: False
from weakshot.core.ops.int8.linear import Int8Linear, Quantised
weight = torch.zeros(16, 64)
weight[:, 0] = 1  # Mixed, every weight is at the end of its range, and so is every input.
x = weight[:4] * torch.tensor([[1.], [-1], [1], [1]])
print(Int8Linear(weight, torch.zeros(16))._sums(Quantised.of(x))[:2, 0].astype(int).tolist())
"""
    command = ["env", "ONEDNN_MAX_CPU_ISA=AVX2", sys.executable, "-P", "-c", script]
    most = 64 * 127 * linear.WEIGHT_LEVELS
    assert subprocess.check_output(command, text=True).strip() == str([most, -most])


@pytest.mark.parametrize("side", [32, 44])
@pytest.mark.parametrize("family", CONFIGS)
def test_the_network_is_near_float64_and_ignores_batch_and_threads(family, side, tmp_path):
    backbone = backbone_of(CONFIGS[family](), tmp_path, side)
    assert backbone.spec.has_int8
    images, before = (
        torch.randint(256, (5, 3, side, side), dtype=torch.uint8),
        torch.get_num_threads(),
    )
    found = Int8Vit(backbone)(images)
    torch.set_num_threads(3)
    try:
        assert torch.equal(Int8Vit(backbone)(images[1:]), found[1:])
        later = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
        counts = [torch.get_num_threads()]
        later.start(), later.join()
        assert counts == [3, 3]
    finally:
        torch.set_num_threads(before)
    with torch.no_grad():
        wanted = backbone.double()(images)
    centre = wanted.mean(0)
    assert error(found - centre, wanted - centre) < 0.1


def test_other_networks_stay_in_floats(tmp_path, timm_folder):
    assert not backbone_of(CONFIGS["dinov2"](use_swiglu_ffn=True), tmp_path / "a").spec.has_int8
    assert not backbone_of(CONFIGS["dinov2"](hidden_act="relu"), tmp_path / "b").spec.has_int8
    assert not find_backbone(str(timm_folder[0]), image_size=32, pretrained=True).spec.has_int8
