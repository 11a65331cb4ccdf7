"""CSV files that are safe to open in a spreadsheet."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from weakshot.data_pipes.storage.files import replacing
from weakshot.data_pipes.storage.locations import Location


def write_csv(path: Location, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file atomically, locally or at a URL."""
    with replacing(path) as scratch:
        fill_csv(scratch, header, rows)


def fill_csv(scratch: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write CSV rows to a local scratch file that the caller will move into place."""
    with scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([_as_text(cell) for cell in row] for row in rows)


def _as_text(cell: object) -> object:
    """An apostrophe stops a spreadsheet from running text as a formula.

    Text that starts with one gains another, so removing one always gives the original.
    """
    if isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r\n'")):
        return f"'{cell}"
    return cell
