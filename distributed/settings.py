"""Settings of how work is carried out. docs/settings.md explains each one."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from weakshot.core.errors import check_range


@dataclass(frozen=True)
class EngineSettings:
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    decoder: Literal["auto", "dali", "torchvision"] = "auto"
    zero: int = 1
    compile: bool = False
    checkpoint_seconds: float = 60.0
    retries: int = 10

    def __post_init__(self) -> None:
        check_range(self, 0, 2, "zero")
        check_range(self, 0, inf, "checkpoint_seconds", "retries")
