"""Every setting of a run. Each section's dataclass lies beside the code that reads it.

None means "not given". A run fills in those that have an automatic value. The docstrings here make
docs/reference/settings.md.
"""

from dataclasses import dataclass, field
from math import inf

from weakshot.core.errors import UsageError, check_range
from weakshot.core.settings import (
    FeatureSettings,
    NetworkSettings,
    RelevanceSettings,
    SimNetSettings,
    SimNoiProSettings,
    SimTransSettings,
    TrainSettings,
)
from weakshot.data_pipes.settings import AugmentSettings, DuplicateSettings, PackSettings
from weakshot.data_pipes.sources.spec import Spec, parse_spec
from weakshot.data_pipes.storage.locations import Location, locate
from weakshot.distributed.settings import EngineSettings

ROLES = ("web", "base", "clean", "val", "test")
PRETRAINED_BACKBONE, SCRATCH_BACKBONE = "facebook/dinov2-small", "resnet50.a1_in1k"
"""DINOv2 has the better features. From random weights, a ResNet needs less data."""
TEXT_MODEL = "google/siglip2-base-patch16-224"


@dataclass(frozen=True)
class NameSettings:
    """How `auto` uses the names of the classes."""

    images: int | None = None
    """The web images that the text model sees. Its features of the rest are inferred from the
    backbone's. By default it is 30 for each class, and at least 3,000."""

    def __post_init__(self) -> None:
        check_range(self, 100, inf, "images")


@dataclass(frozen=True)
class AutoSettings:
    """The default method."""

    rescore: bool | None = None
    """With `finetune`, score the images again on tuned features, which doubles the training. By
    default that is done if the frozen features confuse over a tenth of the right images."""


@dataclass(frozen=True)
class ReportSettings:
    """What the report compares a run with."""

    baselines: bool = True
    """Train the plain and clean-only baselines."""
    estimate: bool = True
    """Without `test` or `val`, estimate the accuracy from held-out clean images."""


@dataclass(frozen=True)
class Config:
    """The run. Each of these also has a flag of the same name, such as `--image-size`."""

    web: tuple[str, ...] = ()
    """Noisy images of the classes to learn. One source or several. Required."""
    base: str | None = None
    """Clean images of other classes, which `auto` and `simtrans` learn similarity from."""
    clean: str | None = None
    """Verified images of the web classes. `auto` and the relevance methods judge by them, and they
    train the classifier with weight 1."""
    val: str | None = None
    """Clean images to compare settings on. Only reported."""
    test: str | None = None
    """Clean images to measure on. Only reported."""
    out: str | None = None
    """The run directory. Required."""
    store: str | None = None
    """Where finished stages are kept. Runs that share a store share stages. By default it is
    RUN/store."""
    method: str | None = None
    """How the web images are scored: `auto`, `simtrans`, `simnoipro`, `gcn`, `plain` or one of
    the other relevance methods.
    The default is `auto`."""
    backbone: str | None = None
    """A timm name, a Hugging Face `OWNER/NAME`, a folder or a run's `model` folder. The default is
    `facebook/dinov2-small` or, without `network.pretrained`, `resnet50.a1_in1k`."""
    text_model: str | None = None
    """The SigLIP model with which `auto` matches images to class names: a Hugging Face name, a
    folder, or `none`. The default is `google/siglip2-base-patch16-224`. If `backbone` is given, the
    default is that model if it is a SigLIP, and otherwise `none`."""
    classes: str | None = None
    """A table of the classes' names, synonyms and descriptions, for the text model."""
    image_size: int | None = None
    """The side of the network's input, 8 to 2,048 px. By default it is the backbone's own."""
    finetune: bool = False
    """Train the backbones of SimNet and the classifier."""
    epochs: int | None = None
    """The classifier's passes: 10 when fine-tuning; otherwise enough for 1,000 steps, and at least
    3."""
    generalized: bool = False
    """Classify the base classes too, with a class-balanced loss."""
    reviewed: str | None = None
    """A reviewer's verdicts, which add to those that the run directory keeps."""
    other: str | None = None
    """A web class that is a catch-all."""
    workers: int | None = None
    """Training processes and task slots. The default is one per GPU, or 1."""
    address: str | None = None
    """A running Ray cluster to use."""
    seed: int = 0
    """Fixes initial weights, batches and augmentation."""
    profile: bool = False
    """Write PyTorch traces to `RUN/profile`."""
    pack: PackSettings = field(default_factory=PackSettings)
    duplicates: DuplicateSettings = field(default_factory=DuplicateSettings)
    augment: AugmentSettings = field(default_factory=AugmentSettings)
    network: NetworkSettings = field(default_factory=NetworkSettings)
    features: FeatureSettings = field(default_factory=FeatureSettings)
    names: NameSettings = field(default_factory=NameSettings)
    auto: AutoSettings = field(default_factory=AutoSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    simnet: SimNetSettings = field(default_factory=SimNetSettings)
    simtrans: SimTransSettings = field(default_factory=SimTransSettings)
    relevance: RelevanceSettings = field(default_factory=RelevanceSettings)
    simnoipro: SimNoiProSettings = field(default_factory=SimNoiProSettings)
    engine: EngineSettings = field(default_factory=EngineSettings)
    report: ReportSettings = field(default_factory=ReportSettings)

    def __post_init__(self) -> None:
        check_range(self, 1, inf, "epochs", "workers")
        check_range(self, 8, 2048, "image_size")
        check_range(self, 0, 2**32 - 1, "seed")
        if self.finetune and self.train.classifier not in (None, "linear"):
            raise UsageError(
                f"train.classifier is {self.train.classifier}, which needs frozen features. With "
                "--finetune, set it to linear"
            )
        if self.simnet.head_steps == 0 and not (self.finetune and self.simnet.epochs):
            raise UsageError(
                "simnet.head_steps is 0, so SimNet would never train. Raise it, or use --finetune "
                "with simnet.epochs above 0"
            )

    @property
    def backbone_name(self) -> str:
        """The backbone that was given, or else the default for whether it is pretrained."""
        return self.backbone or (
            PRETRAINED_BACKBONE if self.network.pretrained else SCRATCH_BACKBONE
        )

    def run_folder(self) -> Location:
        """Return `out` as a location, after checking that `web` and `out` were given."""
        if not self.web:
            raise UsageError(
                "--web is missing. Give a folder with a subfolder of web images per class."
            )
        if self.out is None:
            raise UsageError("--out is missing. Give a folder for the run's results.")
        return locate(self.out)

    def store_folder(self) -> Location:
        """Return `store` as a location, or else RUN/store."""
        return locate(self.store) if self.store else locate(str(self.out)) / "store"

    def sources(self) -> dict[str, list[Spec]]:
        """Return the parsed sources of each role that has any."""
        given = {role: getattr(self, role) for role in ROLES}
        return {
            role: [parse_spec(path) for path in (paths if role == "web" else [paths])]
            for role, paths in given.items()
            if paths
        }
