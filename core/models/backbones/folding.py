"""Folding each frozen BatchNorm into the convolution before it.

The convolution's weights are scaled anew in every forward pass, so both layers still train and the
state dict keeps its keys. Folding saves a pass over the activations in each direction, and a stored
copy of them.
"""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def fold_norms(net: nn.Module, example: Tensor) -> int:
    """Fold the BatchNorms of `net` in place, and return how many were folded.

    `example` is an input batch, which is run once to find the pairs of layers. `net` must stay in
    evaluation mode afterwards, since folding uses the running statistics.
    """
    # The pairs are found from the autograd graph, which inference-mode tensors cannot build.
    traceable = not any(parameter.is_inference() for parameter in net.parameters())
    pairs = _pairs(net, example) if traceable and any(map(_is_norm, net.modules())) else []
    for conv, norm in pairs:
        # Overriding `forward` on the instance leaves the module tree and its names as they are.
        vars(conv)["forward"] = partial(_scaled_convolution, conv, norm)
        vars(norm)["forward"] = partial(_after_norm, norm)
    return len(pairs)


def _scaled_convolution(conv: nn.Conv2d, norm: Any, x: Tensor) -> Tensor:
    assert not norm.training
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    offset = -norm.running_mean if conv.bias is None else conv.bias - norm.running_mean
    weight = conv.weight * scale[:, None, None, None]
    return conv._conv_forward(x, weight, torch.addcmul(norm.bias, offset, scale))


def _after_norm(norm: Any, x: Tensor) -> Tensor:
    """What is left of a folded norm: nothing for torch's, dropout and activation for timm's."""
    return x if type(norm) is nn.BatchNorm2d else norm.act(norm.drop(x))


def _is_norm(module: Any) -> bool:
    """Whether it is torch's BatchNorm2d or timm's BatchNormAct2d, and can be folded.

    Types are matched exactly, because any other subclass might compute something else.
    """
    known = type(module) is nn.BatchNorm2d or type(module).__name__ == "BatchNormAct2d"
    return known and module.affine and module.track_running_stats


@torch.inference_mode(False)
@torch.enable_grad()
def _pairs(net: nn.Module, example: Tensor) -> list[tuple[nn.Conv2d, nn.Module]]:
    """Find each convolution whose output goes to one norm and nowhere else, by tracing a pass."""
    made: dict[object, nn.Conv2d] = {}
    read: dict[nn.Module, object] = {}
    calls: Counter[nn.Module] = Counter()

    def after_conv(conv: nn.Conv2d, inputs: tuple[Tensor], output: Tensor) -> None:
        made[output.grad_fn] = conv
        calls[conv] += 1

    def before_norm(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        read[norm] = inputs[0].grad_fn
        calls[norm] += 1

    with ExitStack() as hooks:
        for module in net.modules():
            if type(module) is nn.Conv2d:
                hooks.enter_context(module.register_forward_hook(after_conv))
            elif _is_norm(module):
                hooks.enter_context(module.register_forward_pre_hook(before_norm))
        readers = _readers(net(example.clone().requires_grad_()).grad_fn)
    return [
        (made[node], norm)
        for norm, node in read.items()
        if node in made and readers[node] == calls[made[node]] == calls[norm] == 1
    ]


def _readers(root: Any) -> Counter[object]:
    """How many nodes of the graph read each node."""
    readers: Counter[object] = Counter()
    waiting = [root]
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and not readers[node]:
                waiting.append(node)
            readers[node] += 1
    return readers
