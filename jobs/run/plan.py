"""Checking everything that is quick to check, before a run writes anything."""

from dataclasses import dataclass, replace

from weakshot.core.errors import UsageError
from weakshot.data_pipes.sources.npz import Archive
from weakshot.data_pipes.storage.locations import Location
from weakshot.jobs.config.schema import Config
from weakshot.jobs.inputs.sources import (
    Source,
    count_classes,
    find_sources,
    show_classes,
    show_sources,
)
from weakshot.jobs.methods import choose_method, method_named
from weakshot.jobs.output import run_files
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.targets import check_target
from weakshot.jobs.run import checks
from weakshot.jobs.run.host import fit_to_host
from weakshot.jobs.stages.backbone import locate_backbone
from weakshot.jobs.stages.verdicts import Marks, open_marks


@dataclass(frozen=True)
class Plan:
    """A config that has passed every check which needs no long work."""

    config: Config
    out: Location
    sources: list[Source]
    notes: list[str]
    marks: Marks

    @property
    def has_images(self) -> bool:
        return not isinstance(self.sources[0].content, Archive)


def plan_run(
    config: Config,
    display: Display,
    *,
    every_class: bool = False,
    sources: list[Source] | None = None,
) -> Plan:
    """Check everything that is quick to check. Nothing is written. `sources` spares a listing."""
    out, given = config.run_folder(), config.sources()
    config = replace(config, method=choose_method(config.method, given))
    method = method_named(config.method)
    if config.generalized and "base" not in given:
        raise UsageError("--generalized classifies the base classes too, so it needs --base.")
    paths = [spec.location for specs in given.values() for spec in specs]
    check_target("--out", out, paths)
    check_target("--store", config.store_folder(), paths)
    run_files.check_run_folder(out)
    run_files.complete_results(out)
    fitted, notes = fit_to_host(config)
    if method.trains_simnet and config.finetune and config.features.pca:
        raise UsageError(
            "features.pca cannot be used on SimNet's features with --finetune. Drop one."
        )
    if not method.denoises and "base" in given and not config.generalized:
        notes.append(
            f"The method is {config.method}, which learns nothing from --base. Try --method auto."
        )
    marks = open_marks(out, config.reviewed)
    sources = sources or find_sources(config)
    if config.backbone and not isinstance(sources[0].content, Archive):
        locate_backbone(replace(config, network=replace(config.network, pretrained=False)))
    counts, spellings = count_classes(sources)
    checks.check_labels(counts["web"])
    if all(source.is_counted for source in sources):
        checks.check_classes(fitted, counts)
    show_sources(sources, display)
    show_classes(counts, display, every=every_class)
    return Plan(fitted, out, sources, notes + spellings, marks)
