"""Settings of packing, duplicates and augmentation.

Their docstrings make docs/reference/settings.md.
"""

from dataclasses import dataclass
from math import inf

from weakshot.core.errors import check_range


@dataclass(frozen=True)
class PackSettings:
    """How images are stored in shards."""

    short_side: int | None = None
    """Larger images are shrunk to this. 0 keeps their size. By default it is 256, or more if
    `image_size` needs it."""
    quality: int = 90
    """JPEG quality of the images that are re-encoded."""

    def __post_init__(self) -> None:
        check_range(self, 0, inf, "short_side")
        check_range(self, 1, 100, "quality")


@dataclass(frozen=True)
class DuplicateSettings:
    """What is done about copies."""

    collapse: bool = True
    """Judge and train on one copy of an image in each class."""
    placeholder: int = 50
    """A picture with this many copies among the web images scores 0. 0 switches that off."""
    keep_test_copies: bool = False
    """Train on copies and edits of test and validation images too."""

    def __post_init__(self) -> None:
        if self.placeholder:
            check_range(self, 2, inf, "placeholder")


@dataclass(frozen=True)
class AugmentSettings:
    """Augmentation applies only with `finetune`. Frozen features come from the central crop."""

    rotation: float = 30.0
    """The largest rotation, in degrees either way."""
    min_scale: float = 0.5
    """The smallest crop, as a share of the area."""
    flip: bool | None = None
    """Mirror half the images. By default every method does so but `auto`, since it would change
    what text or a road sign means."""

    @property
    def mirrors(self) -> bool:
        return self.flip is not False

    def __post_init__(self) -> None:
        check_range(self, 0, 180, "rotation")
        check_range(self, 0.01, 1, "min_scale")
