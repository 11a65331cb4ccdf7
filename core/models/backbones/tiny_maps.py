"""A way around a fault in oneDNN's bfloat16 convolutions, which small images meet.

On a feature map that is no wider than the padding, some of a kernel's taps see nothing but padding,
and oneDNN may leave their gradient uninitialised. A ResNet at 16 px then learns NaNs.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad


def pad_tiny_maps(net: nn.Module) -> None:
    """Have the convolutions of `net` pad such maps themselves. Their outputs do not change."""
    for conv in net.modules():
        if isinstance(conv, nn.Conv2d) and conv.padding_mode == "zeros":
            vars(conv)["_conv_forward"] = partial(_convolve, conv)


def _convolve(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    sides = conv._reversed_padding_repeated_twice
    if torch.is_grad_enabled() and min(x.shape[2:]) <= max(sides):
        return conv2d(pad(x, sides), weight, bias, conv.stride, 0, conv.dilation, conv.groups)
    return type(conv)._conv_forward(conv, x, weight, bias)
