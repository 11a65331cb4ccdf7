"""Settings of the networks and their objectives. docs/settings.md explains each one."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from weakshot.core.errors import UsageError, check_range

HeadKind = Literal["linear", "cosine", "prototype"]


@dataclass(frozen=True)
class NetworkSettings:
    pretrained: bool = True
    batch_statistics: bool = False


@dataclass(frozen=True)
class OptimizerSettings:
    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: float = 2e-3
    backbone_lr: float = 3e-4
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        check_range(self, 0, inf, "lr", "backbone_lr", "weight_decay")


@dataclass(frozen=True)
class TrainSettings(OptimizerSettings):
    batch_size: int | None = None
    classifier: HeadKind | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, 1, inf, "batch_size")


@dataclass(frozen=True)
class SimNetSettings(OptimizerSettings):
    lr: float = 3e-4
    backbone_lr: float = 3e-5
    hidden: int = 1024
    init: Literal["distance", "random"] = "distance"
    batch_size: int = 100
    classes_per_batch: int = 10
    head_steps: int | None = None
    epochs: int = 1
    warmup: Literal["web", "base", "none"] = "web"
    warmup_epochs: int = 3
    warmup_lr: float = 3e-4
    adversarial: bool = True
    beta: float = 0.1
    adversarial_pairs: int | Literal["all"] = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, 0, inf, "head_steps", "epochs", "beta", "warmup_lr")
        check_range(self, 1, inf, "hidden", "warmup_epochs")
        check_range(self, 2, inf, "classes_per_batch")
        if self.adversarial_pairs != "all":
            check_range(self, 1, inf, "adversarial_pairs")
        if self.batch_size < 2 * self.classes_per_batch:
            raise UsageError(
                f"batch_size ({self.batch_size}) must be at least twice classes_per_batch "
                f"({self.classes_per_batch}), or a batch holds no similar pairs"
            )


@dataclass(frozen=True)
class SimTransSettings:
    weights: bool = True
    graph: bool = True
    alpha: float = 1.0
    unit_features: bool = True
    graph_features: Literal["stored", "live"] = "stored"

    def __post_init__(self) -> None:
        check_range(self, 0, inf, "alpha")


@dataclass(frozen=True)
class FeatureSettings:
    pca: int | None = None
    centre: bool = True

    def __post_init__(self) -> None:
        check_range(self, 2, inf, "pca")


@dataclass(frozen=True)
class RelevanceSettings:
    neighbours: int = 50
    rescale: bool | None = None
    steps: int = 100
    lr: float = 0.1
    weight_decay: float = 0.02
    noisy_weight: float = 0.5
    constant: float = 0.1

    def __post_init__(self) -> None:
        check_range(self, 1, 1000, "neighbours")
        check_range(self, 1, inf, "steps")
        check_range(self, 0, inf, "lr", "weight_decay", "noisy_weight")
        check_range(self, 0, 1, "constant")


@dataclass(frozen=True)
class SimNoiProSettings:
    groups: int = 5
    grouping: Literal["windows", "kmeans"] = "windows"
    alpha: float = 0.4
    alpha_order: Literal["rising", "equal", "falling"] = "rising"
    beta: float = 0.4
    minimise: bool = False

    def __post_init__(self) -> None:
        check_range(self, 1, 16, "groups")
        check_range(self, 0, inf, "alpha", "beta")
