"""Settings of packing, duplicates and augmentation. docs/settings.md explains each one."""

from dataclasses import dataclass
from math import inf

from weakshot.core.errors import check_range


@dataclass(frozen=True)
class PackSettings:
    short_side: int | None = None
    quality: int = 90

    def __post_init__(self) -> None:
        check_range(self, 0, inf, "short_side")
        check_range(self, 1, 100, "quality")


@dataclass(frozen=True)
class DuplicateSettings:
    collapse: bool = True
    placeholder: int = 50
    keep_test_copies: bool = False

    def __post_init__(self) -> None:
        if self.placeholder:
            check_range(self, 2, inf, "placeholder")


@dataclass(frozen=True)
class AugmentSettings:
    rotation: float = 30.0
    min_scale: float = 0.5
    flip: bool = True

    def __post_init__(self) -> None:
        check_range(self, 0, 180, "rotation")
        check_range(self, 0.01, 1, "min_scale")
