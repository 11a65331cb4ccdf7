"""Image backbones, from timm and from Hugging Face transformers."""

from weakshot.core.models.backbones.finding import find_backbone
from weakshot.core.models.backbones.network import Backbone, build_backbone
from weakshot.core.models.backbones.spec import BackboneSource, BackboneSpec

__all__ = ["Backbone", "BackboneSource", "BackboneSpec", "build_backbone", "find_backbone"]
