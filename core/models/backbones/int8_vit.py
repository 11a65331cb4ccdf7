"""A frozen DINOv2 or SigLIP for an x86 CPU, with its linear layers in 8-bit integers.

Attention, the patch embedding and the pooling stay in float32. Each thread takes whole images
through the network, so threads never wait for each other and their activations stay in the cache.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from weakshot.core.models.backbones.network import Backbone
from weakshot.core.ops.int8.linear import Int8Linear, Quantised

GROUP = 2
"""The images that a thread takes at once. One is a tenth slower, and more gain next to nothing."""


def _linear(block: nn.Module, pattern: str) -> tuple[Tensor, Tensor]:
    """Find a weight and bias by name. Releases of transformers have named them in two ways."""
    (layer,) = (part for name, part in block.named_modules() if re.search(f"({pattern})$", name))
    assert isinstance(layer, nn.Linear)
    return layer.weight, torch.zeros(layer.out_features) if layer.bias is None else layer.bias


class _Block:
    """One pre-norm transformer block."""

    def __init__(self, block: nn.Module, heads: int) -> None:
        def scaled(pattern: str, scale: str) -> Int8Linear:
            weight, bias = _linear(block, pattern)
            gain = getattr(block, scale).lambda1 if hasattr(block, scale) else torch.ones(1)
            return Int8Linear(weight * gain[:, None], bias * gain)

        self._heads = heads
        self._norms = [part for part in block.children() if isinstance(part, nn.LayerNorm)]
        parts = [_linear(block, name) for name in ("q_proj|query", "k_proj|key", "v_proj|value")]
        self._qkv = Int8Linear(*map(torch.cat, zip(*parts, strict=True)))
        self._out = scaled(r"o_proj|out_proj|output\.dense", "layer_scale1")
        self._up, self._down = Int8Linear(*_linear(block, "fc1")), scaled("fc2", "layer_scale2")

    def __call__(self, tokens: Tensor, wanted: int | None = None) -> Tensor:
        """Update tokens [B, T, D], maybe in place, and return all or only the first `wanted`."""
        qkv = self._qkv(Quantised.normed(tokens.flatten(0, 1), self._norms[0]))
        q, k, v = qkv.view(*tokens.shape[:2], 3, self._heads, -1).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(q[:, :, :wanted], k, v).transpose(1, 2)
        tokens = tokens[:, :wanted].contiguous()
        rows = tokens.flatten(0, 1)
        self._out.add_to(rows, Quantised.of(attended.reshape(rows.shape)))
        self._down.add_to(rows, self._up.gelu(Quantised.normed(rows, self._norms[1])))
        return tokens


class Int8Vit:
    """Stands in for a `Backbone` on the CPU whose `spec.has_int8`."""

    @torch.no_grad()
    def __init__(self, backbone: Backbone) -> None:
        model: Any = backbone.net.model
        model = getattr(model, "vision_model", model)
        side = backbone.spec.image_size
        blank, self._by_class_token = torch.zeros(1, 3, side, side), hasattr(model, "layernorm")
        if self._by_class_token:
            blocks, positions = model.encoder.layer, model.embeddings(blank)
            self._pool = nn.Sequential(model.layernorm, nn.Flatten())
        else:
            blocks, positions = model.encoder.layers, model.embeddings(blank, True)
            self._pool = nn.Sequential(model.post_layernorm, model.head)
        # What a blank image gives: the class token, the positions and the patches' bias.
        self._positions = positions[0].contiguous()
        (patches,) = (part for part in model.embeddings.modules() if isinstance(part, nn.Conv2d))
        self._patch, self._patch_weight = patches.stride[0], patches.weight.detach().flatten(1)
        self._mean, self._inverse_std = backbone.mean, backbone.inverse_std
        self._blocks = [_Block(block, model.config.num_attention_heads) for block in blocks]
        self._count = torch.get_num_threads()
        self._threads = ThreadPoolExecutor(self._count, "weakshot-int8", _work_alone)

    def __call__(self, images: Tensor) -> Tensor:
        """Map images [B, 3, S, S] with values from 0 to 255 to pooled features [B, D]."""
        try:
            return torch.cat([*self._threads.map(self._features, images.split(GROUP))])
        finally:
            torch.set_num_threads(self._count)  # Threads that start later copy the last setting.

    @torch.inference_mode()
    def _features(self, images: Tensor) -> Tensor:
        # Floats are rounded an image at a time, since a product's rounding depends on its shape.
        tokens = torch.stack([self._tokens(image) for image in images])
        for block in self._blocks[:-1]:
            tokens = block(tokens)
        tokens = self._blocks[-1](tokens, 1 if self._by_class_token else None)
        return torch.cat([self._pool(image) for image in tokens.split(1)])

    def _tokens(self, image: Tensor) -> Tensor:
        pixels, side = (image - self._mean).mul_(self._inverse_std), self._patch
        patches = pixels.unfold(1, side, side).unfold(2, side, side).permute(1, 2, 0, 3, 4)
        rows, tokens = patches.reshape(-1, 3 * side * side), self._positions.clone()
        tokens[-len(rows) :].addmm_(rows, self._patch_weight.T)
        return tokens


def _work_alone() -> None:
    """Keep torch from starting a team of threads for each of ours."""
    torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line.
    torch.set_num_threads(1)
