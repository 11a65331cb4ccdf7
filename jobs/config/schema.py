"""Every setting of a run. Each section's dataclass lies beside the code that reads it."""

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


@dataclass(frozen=True)
class ReportSettings:
    baselines: bool = True
    estimate: bool = True


@dataclass(frozen=True)
class Config:
    """None means "not given". A run fills in those that have an automatic value."""

    web: tuple[str, ...] = ()
    base: str | None = None
    clean: str | None = None
    val: str | None = None
    test: str | None = None
    out: str | None = None
    store: str | None = None
    method: str | None = None
    backbone: str | None = None
    image_size: int | None = None
    finetune: bool = False
    epochs: int | None = None
    generalized: bool = False
    reviewed: str | None = None
    other: str | None = None
    workers: int | None = None
    address: str | None = None
    seed: int = 0
    profile: bool = False
    pack: PackSettings = field(default_factory=PackSettings)
    duplicates: DuplicateSettings = field(default_factory=DuplicateSettings)
    augment: AugmentSettings = field(default_factory=AugmentSettings)
    network: NetworkSettings = field(default_factory=NetworkSettings)
    features: FeatureSettings = field(default_factory=FeatureSettings)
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
        """DINOv2 has the better features. The rates of training suit a ResNet."""
        trains = self.finetune or not self.network.pretrained
        return self.backbone or ("resnet50.a1_in1k" if trains else "facebook/dinov2-small")

    def run_folder(self) -> Location:
        """`out`, once the two settings that every run needs are known to be there."""
        if not self.web:
            raise UsageError(
                "--web is missing. Give a folder with a subfolder of web images per class."
            )
        if self.out is None:
            raise UsageError("--out is missing. Give a folder for the run's results.")
        return locate(self.out)

    def store_folder(self) -> Location:
        return locate(self.store) if self.store else locate(str(self.out)) / "store"

    def sources(self) -> dict[str, list[Spec]]:
        """The sources given for each role that has any."""
        given = {role: getattr(self, role) for role in ROLES}
        return {
            role: [parse_spec(path) for path in (paths if role == "web" else [paths])]
            for role, paths in given.items()
            if paths
        }
