"""Putting the page together. The template escapes every name from the user's data."""

import base64
import hashlib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.files import fingerprint, write_text
from weakshot.data_pipes.storage.locations import Location
from weakshot.jobs.config import Config
from weakshot.jobs.inputs.review import COLUMNS, Mark
from weakshot.jobs.pipeline import RunContext, Splits, trained_classes
from weakshot.jobs.report import charts
from weakshot.jobs.report.sheets import add_thumbnails, class_sheets, duplicate_sheets
from weakshot.jobs.stages.copies import Copies

MAX_BYTES = 24_000_000
"""The page's size limit. The thumbnails share what the rest of the page leaves."""
MAX_SKIPPED = 200


def write_report(
    context: RunContext,
    splits: Splits,
    config: Config,
    folder: Location,
    scores: Samples,
    copies: Copies,
    marks: list[Mark],
    metrics: Mapping[str, Any],
) -> None:
    """Write report.html.

    Args:
        context: Gives the training curves, and runs the thumbnail stage.
        splits: The sets after `remove_copies`.
        config: The complete config.
        folder: Gets the file.
        scores: A row for one copy of each web image, with its `input`.
        copies: Gives the groups of duplicates.
        marks: The verdicts that the run applied.
        metrics: The content of metrics.json.
    """
    inputs = {name: at for at, name in enumerate(np.unique(scores.column("input")))}
    sheets = class_sheets(splits, scores, metrics["per_class"])
    groups = duplicate_sheets(splits, copies)
    script = files(__package__).joinpath("page.js").read_text("utf-8")
    state = {
        # Marks outlive a rerun on the same sources, until a review has been handed in.
        "key": fingerprint(config.web, [mark[: len(COLUMNS)] for mark in marks]),
        "columns": COLUMNS,
        "inputs": list(inputs),
        "classes": trained_classes(config, splits),
        "earlier": [mark[: len(COLUMNS)] for mark in marks],
    }
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    templates.filters["thousands"] = "{:,.0f}".format

    def render() -> str:
        return templates.get_template("page.html").render(
            config=config,
            has_images=splits.backbone is not None,
            metrics=metrics,
            accuracy=charts.accuracy_bars(metrics),
            curves=charts.training_curves(context.curves.points),
            histogram=charts.histogram(scores.column("score"), 40),
            sheets=sheets,
            groups=groups,
            inputs=inputs,
            skipped=splits.skipped[:MAX_SKIPPED],
            state=state,
            script=script,
            script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )

    if splits.backbone is not None:
        pictures = [p for sheet in sheets.values() for row in sheet.rows.values() for p in row]
        pictures += [group.picture for group in groups]
        add_thumbnails(context, splits, pictures, MAX_BYTES - len(render().encode()))
    write_text(folder / "report.html", render())
