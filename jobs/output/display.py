"""What a person sees while a job runs: bars on a terminal, plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

LINE_SECONDS = 20


class Display:
    """Writes to standard error. Users' names are never read as markup."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(
            stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False
        )

    def say(self, text: str) -> None:
        self._console.print(inert(text), soft_wrap=True)

    def table(self, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        table = Table(*header, box=None, pad_edge=False)
        for column in table.columns:
            column.overflow = "fold"
        for row in rows:
            table.add_row(*(inert(str(cell)) for cell in row))
        self._console.print(table)

    @contextmanager
    def bar(self, title: str, total: int) -> Iterator[Callable[[int, bool], None]]:
        """Yield `advance(images, earlier)`. Earlier work fills the bar but not the rate."""
        bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn(
                "{task.completed:,.0f}/{task.total:,.0f}  {task.fields[rate]:,.0f} images/s"
            ),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal or not total,
        )
        task = bar.add_task(title, total=total, rate=0)
        began = printed = time.monotonic()
        done = fresh = 0

        def advance(images: int, earlier: bool) -> None:
            nonlocal done, fresh, printed
            done, fresh, now = done + images, fresh + (0 if earlier else images), time.monotonic()
            rate = fresh / max(now - began, 1e-9)
            bar.update(task, completed=done, rate=rate)
            if bar.disable and now - printed >= LINE_SECONDS:
                printed = now
                self.say(f"{title}: {done:,}{f'/{total:,}' * bool(total)}, {rate:,.0f} images/s")

        if bar.disable:
            yield advance
        else:
            with bar:
                yield advance


def inert(text: str) -> str:
    """Spell out control characters, which in a file's name could drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
