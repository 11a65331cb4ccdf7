"""Image backbones, from timm and from Hugging Face transformers.

- `finding`: resolves `--backbone` to a `BackboneSource`, without building anything.
- `spec`: the description of a backbone, and fetching its files.
- `network`: builds the `Backbone` module from that description.
- `timm_models` and `transformers_models`: the code that is specific to each library.
- `folding`: folds frozen BatchNorms into convolutions, for speed.
- `tiny_maps`: keeps bfloat16 gradients right on a CPU where feature maps are a few pixels wide.
- `int8_vit`: runs a frozen DINOv2 or SigLIP in 8-bit integers, for speed on a CPU.
"""

from weakshot.core.models.backbones.finding import find_backbone
from weakshot.core.models.backbones.network import Backbone, build_backbone
from weakshot.core.models.backbones.spec import BackboneSource, BackboneSpec

__all__ = ["Backbone", "BackboneSource", "BackboneSpec", "build_backbone", "find_backbone"]
