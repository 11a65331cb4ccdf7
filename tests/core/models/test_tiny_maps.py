from copy import deepcopy

import pytest
import torch
from torch import nn

from weakshot.core.models.backbones import Backbone, BackboneSpec
from weakshot.core.world import World
from weakshot.distributed.runtime.devices import prepare
from weakshot.distributed.settings import EngineSettings


@pytest.mark.parametrize("groups", [1, 256])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (7, 1), (7, 2)])
@pytest.mark.parametrize("side", [1, 2, 3, 4])
def test_bfloat16_gives_the_right_gradient_on_a_tiny_feature_map(side, kernel, stride, groups):
    conv = nn.Conv2d(256, 256, kernel, stride, kernel // 2, groups=groups)
    exact, x = deepcopy(conv), torch.randn(4, 256, side, side)
    exact(x).sum().backward()
    backbone = Backbone(BackboneSpec("", 32, 1, [0] * 3, [1] * 3, {}), conv)
    prepare(backbone, World(), EngineSettings(precision="bfloat16"))
    for size in (1 << 16, conv.weight.numel() // 2, conv.weight.numel()):
        torch.full((size,), torch.nan)  # What uninitialised memory will probably hold.
    with torch.autocast("cpu", torch.bfloat16):
        conv(x).sum().backward()
    torch.testing.assert_close(conv.weight.grad, exact.weight.grad, atol=0.2, rtol=0.02)
