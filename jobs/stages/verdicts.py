"""Keeping a reviewer's verdicts in the run directory, and applying them to later runs."""

import json
import re
from typing import NamedTuple

import numpy as np

from weakshot.core.errors import UsageError
from weakshot.core.scoring.duplicates import SKETCH_SIDE
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.sources.rows import column_key, read_rows
from weakshot.data_pipes.storage.locations import Location, locate
from weakshot.jobs.config import Config, read_yaml
from weakshot.jobs.inputs.review import COLUMNS, Mark, WebImages, check_agreement, read_marks
from weakshot.jobs.output.run_files import VERDICTS
from weakshot.jobs.output.tables import write_csv
from weakshot.jobs.pipeline import RunContext, Splits, trained_classes

KEPT_COLUMNS = (*COLUMNS, "thumbnail")
_THUMBNAIL_SIDE = 4
_THUMBNAIL = re.compile(f"#[0-9a-f]{{{2 * _THUMBNAIL_SIDE**2}}}")
_SAME_PICTURE = 6
"""In grey levels. Packing at another size or quality moves a thumbnail's pixels by 1 or 2."""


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


def open_marks(out: Location, reviewed: str | None) -> Marks:
    """Read the verdicts that the run directory keeps, and those of the --reviewed file."""
    is_other = reviewed is not None and locate(reviewed) != out / VERDICTS
    kept = _kept_marks(out)
    if is_other and not locate(str(reviewed)).exists() and kept and reviewed == _reviewed_of(out):
        return Marks(kept, [])
    return Marks(kept, read_marks(locate(str(reviewed))) if is_other else [])


def _kept_marks(out: Location) -> list[Mark]:
    if (out / VERDICTS).is_file():
        return read_marks(out / VERDICTS)
    if _reviewed_of(out) is None or not (out / "report.html").is_file():
        return []
    # A run of version 0.1.0 holds its verdicts only in its report.
    page = (out / "report.html").read_bytes()
    state = re.search(rb'<script id="state" type="application/json">(.*?)</script>', page)
    rows = json.loads(state[1])["earlier"] if state else []
    return [Mark(*row)._replace(where=str(out / "report.html"), thumbnail="") for row in rows]


def _reviewed_of(out: Location) -> str | None:
    """The file that a run of version 0.1.0 was given. Later runs name their own copy."""
    config = read_yaml(out / "config.yaml", "--out") if (out / "config.yaml").is_file() else {}
    return None if "written_in" in config else config.get("reviewed")


def match_review(context: RunContext, splits: Splits, config: Config, marks: Marks) -> Review:
    """Find the web image of each verdict. A later verdict on an image overrules an earlier one.

    A mistake in a fresh verdict is refused. One that a run has kept and that no longer fits waits,
    with a note.
    """
    everything = [*marks.kept, *marks.given]
    if not everything:
        return Review({}, [])
    images = WebImages(splits.origins["web"], trained_classes(config, splits), everything)
    thumbnails = _Thumbnails(splits["web"])
    applied: dict[int, Mark] = {}
    waiting: dict[tuple[str, str, str], tuple[Mark, str]] = {}
    for group in marks:
        fresh: dict[int, Mark] = {}
        for mark in group:
            found = _fitted(mark, images, thumbnails)
            if isinstance(found, str):
                waiting[_key(mark)] = mark, found
                continue
            image_id, fitted = found
            applied[image_id] = fitted
            waiting.pop(_key(fitted), None)
            if mark.thumbnail is None:
                check_agreement(fresh.setdefault(image_id, fitted), fitted)
        if not fresh and group and group is marks.given and group[0].thumbnail is None:
            _refuse_foreign(group, marks.kept)
    review = Review(
        {key: mark for key, mark in applied.items() if mark.verdict != "none"},
        [mark for mark, _ in waiting.values() if mark.verdict != "none"],
    )
    earlier = {mark.where for mark in marks.kept}
    if count := sum(mark.where in earlier for mark in review.applied.values()):
        context.note(f"{count:,} verdicts of earlier reviews apply. {VERDICTS} holds them.")
    if review.waiting:
        context.note(
            f"{len(review.waiting):,} verdicts are kept but not used, such as that on "
            f"{review.waiting[0].source}: {waiting[_key(review.waiting[0])][1]}"
        )
    return review


def _key(mark: Mark) -> tuple[str, str, str]:
    return mark.source, mark.label, mark.input


def _fitted(mark: Mark, images: WebImages, thumbnails: "_Thumbnails") -> tuple[int, Mark] | str:
    """The mark with its image's id, or the reason why it has no image."""
    try:
        found = images.find(mark)
    except UsageError as error:
        if mark.thumbnail is None:
            raise
        return str(error)
    if found is None:
        return "it is not among the web images."
    now = thumbnails.of(found[0])
    if all(_THUMBNAIL.fullmatch(text or "") for text in (mark.thumbnail, now)):
        old, new = (np.array([*bytes.fromhex(str(text)[1:])]) for text in (mark.thumbnail, now))
        if np.abs(old - new).max() > _SAME_PICTURE:
            return "the file now holds another picture."
    return found[0], found[1]._replace(thumbnail=now)


def _refuse_foreign(given: list[Mark], kept: list[Mark]) -> None:
    """Refuse a file of which no mark fits an image, unless it names images of kept verdicts."""
    if {mark.source for mark in kept}.isdisjoint(mark.source for mark in given):
        raise UsageError(
            f"{given[0].where}: {given[0].source!r} is not a --web image, and nor is any other "
            "there. Is it the review of another set?"
        )


class _Thumbnails:
    """Tiny copies of the web images, which show whether a file still holds the reviewed picture.

    Its name does not, since a scrape that is repeated numbers its files afresh.
    """

    def __init__(self, web: Samples) -> None:
        self._sketches = web.sketches() if isinstance(web, Manifest) else None
        self._ids = web.column("id")
        self._order = self._ids.argsort()

    def of(self, key: int) -> str:
        """Grey pixels in hexadecimal, after a sign that a spreadsheet takes for text."""
        if self._sketches is None:
            return ""
        row = self._order[self._ids.searchsorted(key, sorter=self._order)]
        cells = (_THUMBNAIL_SIDE, SKETCH_SIDE // _THUMBNAIL_SIDE) * 2
        grey = self._sketches[row, : SKETCH_SIDE**2].reshape(cells).mean((1, 3))
        return "#" + grey.round().astype(np.uint8).tobytes().hex()


def keep_verdicts(folder: Location, out: Location, marks: Marks, review: Review) -> None:
    """Write to the pending `folder` the verdicts that will replace those in `out`, if they differ.

    It refuses to replace a file that was edited during the run, or that has a column of the user's.
    """
    if _kept_marks(out) != marks.kept:
        raise UsageError(
            f"{out / VERDICTS} was edited during the run. Run the command again, to apply that too."
        )
    rows, before = (
        [(*mark[: len(COLUMNS)], mark.thumbnail or "") for mark in group]
        for group in ([*review.waiting, *review.applied.values()], marks.kept)
    )
    if (out / VERDICTS).is_file():
        if sorted(rows) == sorted(before):
            return
        header = read_rows(out / VERDICTS, ["source"]).header
        known = {column_key(name) for name in KEPT_COLUMNS}
        if extra := [name for name in header if column_key(name) not in known]:
            raise UsageError(
                f"{out / VERDICTS} has a column of your own, `{extra[0]}`, which would be lost. "
                "Rename the file, and give it as --reviewed."
            )
    elif not rows:
        return
    write_csv(folder / VERDICTS, KEPT_COLUMNS, rows)
