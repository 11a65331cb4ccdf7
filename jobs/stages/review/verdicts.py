"""Keeping a reviewer's verdicts in the run directory, and applying them to later runs."""

from typing import NamedTuple

import numpy as np

from weakshot.core.errors import UsageError
from weakshot.core.scoring.duplicates import SKETCH_SIDE
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.locations import Location, locate
from weakshot.jobs.config import Config
from weakshot.jobs.inputs.class_verdicts import class_fates, match_class_marks
from weakshot.jobs.inputs.kept_verdicts import (
    KEPT_COLUMNS,
    THUMBNAIL_SIDE,
    check_rewritable,
    fitted,
    kept_marks,
    kept_rows,
    reviewed_of,
    thumbnail_text,
)
from weakshot.jobs.inputs.review import Mark, WebImages, check_agreement, read_marks
from weakshot.jobs.output.run_files import VERDICTS
from weakshot.jobs.output.tables import write_csv
from weakshot.jobs.pipeline import RunContext, Splits, trained_classes


class Marks(NamedTuple):
    """The verdicts that a run starts with, before they are matched to images."""

    kept: list[Mark]
    """Those in the run directory."""
    given: list[Mark]
    """Those of --reviewed, which overrule them."""


class Review(NamedTuple):
    """The verdicts after they are matched to the web images."""

    applied: dict[int, Mark]
    """By the id of the web image."""
    waiting: list[Mark]
    """Those that fit no image now. They are kept, since their images may come back."""
    on_classes: list[Mark]
    """The verdicts on whole classes."""
    fates: dict[str, str | None]
    """What those do, as `class_fates` gives it."""


def open_marks(out: Location, reviewed: str | None) -> Marks:
    """Read the verdicts that the run directory keeps, and those of the --reviewed file."""
    is_other = reviewed is not None and locate(reviewed) != out / VERDICTS
    kept = kept_marks(out)
    if is_other and not locate(str(reviewed)).exists() and kept and reviewed == reviewed_of(out):
        return Marks(kept, [])
    given = read_marks(locate(str(reviewed))) if is_other else []
    if (out / VERDICTS).is_file():  # It knows better than an older report what was said before.
        given = [mark for mark in given if not mark.is_passed_on]
    return Marks(kept, given)


def match_review(context: RunContext, splits: Splits, config: Config, marks: Marks) -> Review:
    """Find the web image of each verdict. A later verdict on an image overrules an earlier one.

    A mistake in a fresh verdict is refused. One that a run has kept and that no longer fits waits,
    with a note.
    """
    everything = [*marks.kept, *marks.given]
    if not everything:
        return Review({}, [], [], {})
    classes = trained_classes(config, splits)
    on_classes, gone = match_class_marks((m for m in everything if m.is_on_class), classes)
    marks = Marks(*([mark for mark in group if not mark.is_on_class] for group in marks))
    fates = class_fates(on_classes, classes)
    images = WebImages(splits.origins["web"], classes, everything, fates)
    thumbnails = _Thumbnails(splits["web"])
    applied: dict[int, Mark] = {}
    waiting: dict[tuple[str, str, str], tuple[Mark, str]] = {
        _key(mark): (mark, "the run has no such class.") for mark in gone
    }
    for group in marks:
        fresh: dict[int, Mark] = {}
        for mark in group:
            found = fitted(mark, images, thumbnails.of)
            if isinstance(found, str):
                waiting[_key(mark)] = mark, found
                continue
            image_id, matched = found
            applied[image_id] = matched
            waiting.pop(_key(matched), None)
            if mark.thumbnail is None:
                check_agreement(fresh.setdefault(image_id, matched), matched)
        if not fresh and group and group is marks.given and group[0].thumbnail is None:
            _refuse_foreign(group, marks.kept)
    review = Review(
        {key: mark for key, mark in applied.items() if mark.verdict != "none"},
        [mark for mark, _ in waiting.values() if mark.verdict != "none"],
        [*on_classes.values()],
        fates,
    )
    earlier = {mark.where for mark in marks.kept}
    if count := sum(mark.where in earlier for mark in review.applied.values()):
        context.note(f"{count:,} verdicts of earlier reviews apply. {VERDICTS} holds them.")
    if review.waiting:
        context.note(
            f"{len(review.waiting):,} verdicts are kept but not used, such as that on "
            f"{review.waiting[0].source or review.waiting[0].label}: "
            f"{waiting[_key(review.waiting[0])][1]}"
        )
    return review


def _key(mark: Mark) -> tuple[str, str, str]:
    return mark.source, mark.label, mark.input


def _refuse_foreign(given: list[Mark], kept: list[Mark]) -> None:
    """Refuse a file of which no mark fits an image, unless it names images of kept verdicts."""
    if {mark.source for mark in kept}.isdisjoint(mark.source for mark in given):
        raise UsageError(
            f"{given[0].where}: {given[0].source!r} is not a --web image, and nor is any other "
            "there. Is it the review of another set?"
        )


def grey_thumbnails(sketches: np.ndarray) -> np.ndarray:
    """Shrink sketches [N, SKETCH_BYTES] to the grey pixels [N, 16] that verdicts keep."""
    cells = (THUMBNAIL_SIDE, SKETCH_SIDE // THUMBNAIL_SIDE) * 2
    grey = sketches[:, : SKETCH_SIDE**2].reshape(-1, *cells).mean((2, 4))
    return grey.round().astype(np.uint8).reshape(len(sketches), -1)


class _Thumbnails:
    """The web images' thumbnails by id. A row of features has none."""

    def __init__(self, web: Samples) -> None:
        self._sketches = web.sketches() if isinstance(web, Manifest) else None
        self._ids = web.column("id")
        self._order = self._ids.argsort()

    def of(self, key: int) -> str:
        if self._sketches is None:
            return ""
        row = self._order[self._ids.searchsorted(key, sorter=self._order)]
        return thumbnail_text(grey_thumbnails(self._sketches[row : row + 1]).tobytes())


def keep_verdicts(folder: Location, out: Location, marks: Marks, review: Review) -> None:
    """Write to the pending `folder` the verdicts that will replace those in `out`, if they differ.

    It refuses to replace a file that was edited during the run, or that has a column of the user's.
    """
    if kept_marks(out) != marks.kept:
        raise UsageError(
            f"{out / VERDICTS} was edited during the run. Run the command again, to apply that too."
        )
    rows = kept_rows([*review.on_classes, *review.waiting, *review.applied.values()])
    before = kept_rows(marks.kept) if (out / VERDICTS).is_file() else []
    if sorted(rows) != sorted(before):
        check_rewritable(out)
        write_csv(folder / VERDICTS, KEPT_COLUMNS, rows)
