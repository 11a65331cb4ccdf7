"""A table of paths and labels as a source."""

import posixpath
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice

from weakshot.core.errors import UsageError, some
from weakshot.data_pipes.samples import Skipped
from weakshot.data_pipes.sources import rows as tables
from weakshot.data_pipes.sources.listing import Entry, Listing, class_name, sorted_listing
from weakshot.data_pipes.sources.lookup import look_up
from weakshot.data_pipes.sources.rows import Row, column_key, is_image_name
from weakshot.data_pipes.sources.spec import Spec, WrongLevel, named
from weakshot.data_pipes.storage.locations import Location, is_url, locate, without_secrets

SUFFIXES = tables.TEXT_SUFFIXES + tables.JSON_SUFFIXES + tables.PARQUET_SUFFIXES
PATH_NAMES = (
    *("path", "filepath", "filepaths", "imagepath", "imgpath", "filename", "file", "imagename"),
    *("image", "img", "source", "imageid"),
)
LABEL_NAMES = ("label", "labels", "class", "classname", "category", "target")
SPLIT_NAMES = ("split", "dataset", "set", "subset")
CAPTION_NAMES = ("caption", "text", "alt", "title")
MAX_CAPTION = 300
"""In characters. The words that say what an image shows come first."""


def list_table(spec: Spec, *, labelled: bool = True) -> Listing:
    """List the files that a table names, with their labels.

    A row that has no path, label or file, or that repeats another, goes to `skipped`. Raises
    `UsageError` if no row is left.
    """
    file, names = spec.location, spec.class_names()
    root = locate(spec.options["root"]) if "root" in spec.options else file.parent
    wanted: dict[tuple[str, str], int] = {}
    skipped, captions = [], {}
    for line, typed, label, caption in _records(spec, root, labelled):
        path = without_secrets(typed) if is_url(typed) else _tidied(typed)
        label = sys.intern(class_name(named(label, names)))
        if not typed:
            skipped.append(Skipped(f"line {line}", "no path"))
        elif is_url(typed) and path != typed:
            skipped.append(Skipped(path, "its URL holds credentials"))
        elif labelled and not label:
            skipped.append(Skipped(path, "no label"))
        elif wanted.setdefault((path, label), line) != line:
            skipped.append(Skipped(path, "listed more than once"))
        elif caption:
            captions[path] = caption[:MAX_CAPTION]
    entries = entries_of(root, [*wanted], skipped)
    if captions:
        entries = [entry._replace(caption=captions.get(entry.source, "")) for entry in entries]
    if not entries:
        cause = f" ({skipped[-1].source}: {skipped[-1].reason})" if skipped else ""
        raise UsageError(
            f"{file} lists no image that exists{cause}. Paths count from {root}; for another "
            f"folder, give {file}#root=FOLDER."
        )
    return sorted_listing(root, entries, skipped)


def entries_of(
    root: Location, wanted: Sequence[tuple[str, str]], skipped: list[Skipped]
) -> list[Entry]:
    """Look up (path, label) pairs, and return an entry for each file that exists.

    The others are appended to `skipped`.
    """
    entries = []
    for (path, label), found in zip(wanted, look_up(root, [p for p, _ in wanted]), strict=True):
        if isinstance(found, str):
            skipped.append(Skipped(path, found))
        else:
            entries.append(Entry(path, label, *found[0], found[1]))
    return entries


def _tidied(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/"))


def _is_path(root: Location, cell: str) -> bool:
    """Whether a cell is a path: it has an image's extension, or names a file that exists.

    The name of a table does not count, since a title row may hold that.
    """
    if is_image_name(cell):
        return True
    found = "" if is_url(cell) else next(look_up(root, [_tidied(cell)]))
    return not isinstance(found, str) and (found[1] or root / cell).suffix.lower() not in SUFFIXES


def _records(spec: Spec, root: Location, labelled: bool) -> Iterator[tuple[int, str, str, str]]:
    """Each chosen row's line, path, label and caption."""
    given = [column_key(spec.options["path"])] if "path" in spec.options else []
    keys = [name for name in (*given, *PATH_NAMES, "url") if not name.isdecimal()]
    header, rows = tables.read_rows(spec.location, keys, partial(_is_path, root))
    first = list(islice(rows, tables.SAMPLE_ROWS))
    if not first:
        raise UsageError(f"{spec.location} has no rows.")
    columns = _Columns(spec, header, first)
    path = columns.of_paths()
    label = columns.of_labels(path) if labelled else None
    split, chosen = columns.of_splits(path, label), spec.options.get("split")
    caption = columns.of_captions(path, label)
    splits: Counter[str] = Counter()
    for line, cells in chain(first, rows):
        if len(cells) > columns.count:
            raise UsageError(
                f"{spec.location}, line {line:,} has {len(cells)} cells where others have "
                f"{columns.count}. Put quotation marks around text that holds the separator."
            )
        part, *values = (columns.text(line, cells, at) for at in (split, path, label))
        splits[part] += 1
        if chosen is None or part.casefold() == chosen.casefold():
            said = cells[caption] if caption is not None and caption < len(cells) else ""
            yield line, values[0], values[1], said if isinstance(said, str) else ""
    parts = {part: spec.with_option("split", part) for part in splits if part}
    if chosen is not None and chosen.casefold() not in map(str.casefold, parts):
        raise UsageError(f"{spec.location} has no split {chosen!r}, only {some(parts)}.")
    present = set(map(str.lower, parts))
    if chosen is None and labelled and len(present) > 1 and present & {"train", "training"}:
        raise WrongLevel(f"{spec.location} lists several splits: {some(parts)}.", parts)


class _Columns:
    """Finds a column by the user's word, else by a usual name, else as the only one that fits."""

    def __init__(self, spec: Spec, header: list[str], sample: list[Row]) -> None:
        self._spec, self._sample = spec, [cells for _, cells in sample]
        widths = Counter(len(cells) for cells in self._sample if len(cells) > 1)
        self.count = len(header) or max(widths, key=widths.__getitem__, default=1)
        self._names = header or [str(number + 1) for number in range(self.count)]

    def of_paths(self) -> int:
        if "path" in self._spec.options:
            return self._named("path")
        usual, urls = self._usual(PATH_NAMES), self._usual(["url"])
        fitting = [at for at in range(self.count) if any(map(is_image_name, self._values(at)))]
        if urls and not usual and set(fitting) <= set(urls):
            raise UsageError(
                f"{self._spec.location} lists URLs to download. Give the shards that img2dataset "
                "makes of it, or add #path=url to read them where they lie."
            )
        headerless = [0] if self._names[0] == "1" and self.count <= 2 else []
        best = [at for at in usual if at in fitting] or fitting or usual or headerless
        return self._only(best[:1] if set(best) <= set(usual) else best, "path")

    def of_labels(self, path: int) -> int:
        if "label" in self._spec.options:
            return self._named("label")
        others = [at for at in range(self.count) if at != path and any(self._values(at))]
        if not others:
            raise UsageError(f"{self._spec.location} has paths but no labels. Add a label column.")
        titled = [at for at in others if self._names[at]]  # pandas writes its index untitled.
        return self._only(self._usual(["label"]) or self._usual(LABEL_NAMES) or titled, "label")

    def of_splits(self, *taken: int | None) -> int | None:
        found = [at for at in self._usual(SPLIT_NAMES) if at not in taken]
        if not found and "split" in self._spec.options:
            raise UsageError(f"{self._spec.location} has no `split` column. Leave out #split=.")
        return found[0] if found else None

    def of_captions(self, *taken: int | None) -> int | None:
        return next((at for at in self._usual(CAPTION_NAMES) if at not in taken), None)

    def text(self, line: int, cells: list[str], at: int | None) -> str:
        value = "" if at is None or at >= len(cells) else cells[at]
        if at is not None and not isinstance(value, str):
            raise UsageError(
                f"{self._spec.location}, row {line:,}: `{self._names[at]}` holds a "
                f"{type(value).__name__}. Give one path and one label a row, as text."
            )
        return value

    def _values(self, at: int) -> list[str]:
        return [cells[at] for cells in self._sample if at < len(cells)]

    def _usual(self, keys: Sequence[str]) -> list[int]:
        found = [column_key(name) for name in self._names]
        return [at for key in keys for at, name in enumerate(found) if name == key]

    def _named(self, option: str) -> int:
        name = self._spec.options[option]
        if found := self._usual([column_key(name)]):
            return self._only(found, option)
        if name.isdecimal() and 1 <= int(name) <= self.count:
            return int(name) - 1
        raise UsageError(
            f"{self._spec.location} has no column {name!r}, only {some(self._names, 20)}."
        )

    def _only(self, found: list[int], option: str) -> int:
        if len(found) != 1:
            names = [self._names[at] for at in found or range(self.count)]
            raise UsageError(
                f"It is unclear which column of {self._spec.location} holds the {option}: "
                f"{some(names, 20)}. Name or number it, as in {self._spec}#{option}=COLUMN."
            )
        return found[0]
