"""Image backbones, from timm and from Hugging Face transformers."""

from weakshot.core.backbones.finding import find_backbone
from weakshot.core.backbones.network import Backbone, build_backbone
from weakshot.core.backbones.spec import BackboneSource, BackboneSpec

__all__ = ["Backbone", "BackboneSource", "BackboneSpec", "build_backbone", "find_backbone"]
