"""Settings of the networks and their objectives.

Their docstrings make docs/reference/settings.md.
"""

from dataclasses import dataclass
from math import inf
from typing import Literal

from weakshot.core.errors import UsageError, check_range

HeadKind = Literal["linear", "cosine", "prototype"]
CONVNET_RATE, TRANSFORMER_RATE = 3e-4, 1e-5
"""AdamW's usual rates for fine-tuning. At the first, a transformer forgets its pretraining."""


@dataclass(frozen=True)
class NetworkSettings:
    """The backbone."""

    pretrained: bool = True
    """`false` starts from random weights and downloads nothing."""
    batch_statistics: bool = False
    """Let the backbone's BatchNorm use and update batch statistics. Set it when training from
    scratch."""


@dataclass(frozen=True)
class OptimizerSettings:
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """`adamw`, or `sgd` with momentum 0.9."""
    lr: float = 2e-3
    """The head's peak learning rate."""
    backbone_lr: float | None = None
    """The backbone's peak learning rate. By default it is 3e-4, or 1e-5 for a pretrained
    transformer, times √(batch / 64) if the batch size is the default too."""
    weight_decay: float = 0.01
    """It applies to all parameters."""

    def __post_init__(self) -> None:
        check_range(self, 0, inf, "lr", "backbone_lr", "weight_decay")

    @property
    def backbone_rate(self) -> float:
        """`backbone_lr`, or else the rate that suits a convolutional network."""
        return CONVNET_RATE if self.backbone_lr is None else self.backbone_lr


@dataclass(frozen=True)
class TrainSettings(OptimizerSettings):
    """The classifier's training. Every rate warms up over 5% of the steps, then falls as a
    cosine."""

    batch_size: int | None = None
    """The images in a step, over all workers together. By default it is a power of two from 64
    to 4,096 that leaves an epoch 256 steps, or 1,000 on frozen features. Fine-tuning with a
    `backbone_lr` of yours, or with `network.batch_statistics`, keeps 64."""
    classifier: HeadKind | None = None
    """On frozen features: `linear`, `cosine` or `prototype`. Fine-tuning needs `linear`. Each
    method has its default."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, 1, inf, "batch_size")


@dataclass(frozen=True)
class SimNetSettings(OptimizerSettings):
    """SimNet, the network that SimTrans trains to tell whether two images show one class."""

    lr: float = 3e-4
    """The peak rate of the head and the discriminator."""
    backbone_lr: float | None = None
    """The peak rate of SimNet's backbone. By default it is 3e-5, or 1e-6 for a pretrained
    transformer."""
    hidden: int = 1024
    """H, the width of a relation feature."""
    init: Literal["distance", "random"] = "distance"
    """The head starts as a distance between features; or `random`."""
    batch_size: int = 100
    """M, the images whose pairs make a step, over all workers together."""
    classes_per_batch: int = 10
    """C_m, the classes that those images are drawn from."""
    head_steps: int | None = None
    """Steps of the head alone, on stored features. By default it is 5 per base class, and at least
    300."""
    epochs: int = 1
    """Passes over the base set with the backbone training too. Needs `finetune`."""
    warmup: Literal["web", "base", "none"] = "web"
    """The set on which SimNet's backbone is first trained as a classifier: `web`, `base` or `none`.
    Needs `finetune`, and uses the other `train` settings."""
    warmup_epochs: int = 3
    """The warm-up's passes over its set."""
    warmup_lr: float | None = None
    """The backbone's peak learning rate in the warm-up, with `train.backbone_lr`'s default."""
    adversarial: bool = True
    """Train against a discriminator of base and novel pairs."""
    beta: float = 0.1
    """The adversarial loss's weight, β."""
    adversarial_pairs: int | Literal["all"] = 256
    """The pairs of each domain that the discriminator sees in a step, or `all`."""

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
    """How SimNet's similarities shape the classifier. The equations are those of SimTrans's
    paper."""

    weights: bool = True
    """Weigh each web image's loss (Eq. 1-2). Scores are written either way."""
    graph: bool = True
    """Graph regularisation (Eq. 3). Needs `finetune`."""
    alpha: float = 1.0
    """The weight of graph regularisation, α of Eq. 4."""
    unit_features: bool = True
    """Eq. 3 compares features after centring each batch and scaling them to unit length."""
    graph_features: Literal["stored", "live"] = "stored"
    """`live` runs SimNet's backbone on each augmented batch, as the paper does."""

    def __post_init__(self) -> None:
        check_range(self, 0, inf, "alpha")


@dataclass(frozen=True)
class FeatureSettings:
    """Frozen features."""

    pca: int | None = None
    """Project frozen features onto this many principal components of the web set. The model keeps
    the projection."""
    centre: bool = True
    """Subtract the mean before scaling frozen features to unit length, for the classifier, `auto`
    and the relevance methods."""

    def __post_init__(self) -> None:
        check_range(self, 2, inf, "pca")


@dataclass(frozen=True)
class RelevanceSettings:
    """The relevance methods, which score web images by a few clean ones of their class."""

    neighbours: int = 50
    """The k of the reciprocal graph, up to 1,000."""
    exact: bool = False
    """Search every class exactly. By default, one of over 100,000 images gets 95% of its true
    neighbours."""
    rescale: bool | None = None
    """Stretch each class's relevance over 0 to 1. By default it is on for `simnoipro` and
    `label-propagation`."""
    steps: int = 100
    """The GCN's steps of Adam."""
    lr: float = 0.1
    """The GCN's learning rate, which falls to a tenth after each 30% of the steps."""
    weight_decay: float = 0.02
    """The GCN's L2 penalty."""
    noisy_weight: float = 0.5
    """λ, the weight of the web images in the loss of `gcn` and `mlp`."""
    constant: float = 0.1
    """The relevance that `beta-weighting` gives every web image."""

    def __post_init__(self) -> None:
        check_range(self, 1, 1000, "neighbours")
        check_range(self, 1, inf, "steps")
        check_range(self, 0, inf, "lr", "weight_decay", "noisy_weight")
        check_range(self, 0, 1, "constant")


@dataclass(frozen=True)
class SimNoiProSettings:
    """SimNoiPro's loss, which compares prototypes of the web images with that of the clean ones."""

    groups: int = 5
    """T, the groups of web images that each have a prototype, up to 16."""
    grouping: Literal["windows", "kmeans"] = "windows"
    """Equal windows of relevance, redrawn in each step; or fixed `kmeans` clusters."""
    alpha: float = 0.4
    """The largest α_t, which weighs a group's prototype in the loss."""
    alpha_order: Literal["rising", "equal", "falling"] = "rising"
    """α_t = α t / T from the least relevant group to the most; or `equal`, or `falling`."""
    beta: float = 0.4
    """The weight of the whole noisy prototype."""
    minimise: bool = False
    """Push the prototypes apart instead, as in the paper's ablation."""

    def __post_init__(self) -> None:
        check_range(self, 1, 16, "groups")
        check_range(self, 0, inf, "alpha", "beta")
