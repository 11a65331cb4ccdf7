"""Building the gallery of a run that has none: an older run, or one whose store was deleted."""

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.locations import Location
from weakshot.jobs.config import load_config
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.gallery_files import link_gallery
from weakshot.jobs.run.plan import plan_run
from weakshot.jobs.run.run import open_run
from weakshot.jobs.stages.copies import remove_copies
from weakshot.jobs.stages.review.gallery import build_gallery


def prepare(out: Location) -> None:
    """Pack and embed whatever the store lacks, and index it. The run's results stay as they are."""
    display = Display()
    plan = plan_run(load_config(out / "config.yaml", {"out": out}, {"reviewed": None}), display)
    if not plan.has_images:
        raise UsageError(
            f"{out} was run on features, so it has no images to show. Mark its rows in report.html."
        )
    with open_run(plan, display) as (context, packed, config):
        splits, copies = remove_copies(context, packed, config)
        link_gallery(context.store, out, build_gallery(context, packed, splits, config, copies))
