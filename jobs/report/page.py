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
from weakshot.jobs.inputs.review import COLUMNS
from weakshot.jobs.pipeline import RunContext, Splits, trained_classes
from weakshot.jobs.report import charts
from weakshot.jobs.report.sheets import class_sheets, duplicate_sheets
from weakshot.jobs.report.thumbnails import add_thumbnails
from weakshot.jobs.stages.copies import COPIES_NOTE, Copies
from weakshot.jobs.stages.review.verdicts import Review

MAX_BYTES = 24_000_000
"""The page's size limit. The thumbnails share what the rest of the page leaves."""
MAX_SKIPPED = 200
_SCRIPTS = ("marking.js", "page.js")


def write_report(
    context: RunContext,
    packed: Splits,
    config: Config,
    folder: Location,
    scores: Samples,
    copies: Copies,
    review: Review,
    metrics: Mapping[str, Any],
) -> None:
    """Write report.html.

    Args:
        context: Gives the training curves, and runs the thumbnail stage.
        packed: The sets as they were packed, with all that the run has skipped.
        config: The complete config.
        folder: Gets the file.
        scores: A row for each web image, with its `input`.
        copies: Gives the groups of duplicates.
        review: The verdicts that the run applied.
        metrics: The content of metrics.json.
    """
    inputs = {name: at for at, name in enumerate(scores.table["input"].unique().to_pylist())}
    sheets, unshown = class_sheets(packed, scores, copies, review.applied, metrics["per_class"])
    groups, has_images = duplicate_sheets(packed, copies), packed.backbone is not None
    script = "".join(files(__package__).joinpath(name).read_text("utf-8") for name in _SCRIPTS)
    state = {
        "key": fingerprint(config.web, []),  # So the browser's marks outlive every later run.
        "columns": COLUMNS,
        "inputs": list(inputs),
        "classes": [name for name in trained_classes(config, packed) if name not in review.fates],
        "earlier": [
            mark[: len(COLUMNS)] for mark in (*review.on_classes, *review.applied.values())
        ],
    }
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    templates.filters["thousands"] = "{:,.0f}".format

    def render() -> str:
        return templates.get_template("page.html").render(
            config=config,
            has_images=has_images,
            expected=float((1 - scores.column("score")).sum(dtype=np.float64)),
            unshown=unshown,
            copies_note=COPIES_NOTE,
            metrics=metrics,
            accuracy=charts.accuracy_bars(metrics),
            curves=charts.training_curves(context.curves.points),
            histogram=charts.histogram(scores.column("score"), 40),
            sheets=sheets,
            groups=groups,
            inputs=inputs,
            skipped=packed.skipped[:MAX_SKIPPED],
            state=state,
            script=script,
            script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )

    if has_images:
        pictures = [p for sheet in sheets.values() for row in sheet.rows.values() for p in row]
        pictures += [picture for sheet in sheets.values() for picture in sheet.verified]
        pictures += [picture for group in groups for picture in group.members]
        add_thumbnails(context, packed, pictures, MAX_BYTES - len(render().encode()))
    write_text(folder / "report.html", render())
