"""Where log records go: to standard error, and to RUN/log.txt.

Modules log to `logging.getLogger(__name__)`. Ray workers send their records to the driver, with
their name as `rank`.
"""

import logging
import socket
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count
from pathlib import Path

from weakshot.data_pipes.storage.files import replacing
from weakshot.data_pipes.storage.locations import Location, read_range, stat
from weakshot.jobs.output.display import inert
from weakshot.jobs.output.versions import library_versions

logger = logging.getLogger("weakshot")
_HEADER = b"weakshot log\n"
"""Tells our log from a file of the user's that has its name."""
_UPLOAD_SECONDS = 30
"""An object cannot be appended to, so a log at a URL is written whole, and not after every line."""


class _Formatter(logging.Formatter):
    def __init__(self, *, detailed: bool) -> None:
        prefix = "%(asctime)s %(levelname)s [%(rank)s] " if detailed else ""
        super().__init__(prefix + "%(message)s", "%Y-%m-%dT%H:%M:%S%z", defaults={"rank": "driver"})

    def format(self, record: logging.LogRecord) -> str:
        return inert(super().format(record))


class _Console(logging.Handler):
    """Prints to whatever `sys.stderr` is at the time, which `StreamHandler` would not."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)  # A progress bar replaces sys.stderr.


class _LogFile(logging.Handler):
    """Appends to log.txt or, if that is a file of the user's, to log-2.txt and so on."""

    def __init__(self, folder: Location) -> None:
        super().__init__()
        self.setFormatter(_Formatter(detailed=True))
        files = (folder / ("log.txt" if n == 1 else f"log-{n}.txt") for n in count(1))
        self._file = next(file for file in files if not file.exists() or _is_log(file))
        self._pending, self._flushed_at = [] if self._file.exists() else [_HEADER], 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self._pending.append(f"{self.format(record)}\n".encode())
        is_due = time.monotonic() - self._flushed_at > _UPLOAD_SECONDS
        if is_due or isinstance(self._file, Path) or record.levelno >= logging.WARNING:
            self.flush()

    def flush(self) -> None:
        self._flushed_at, lines = time.monotonic(), b"".join(self._pending)
        with suppress(OSError):  # The run itself will report a full disk or an outage.
            if lines and isinstance(self._file, Path) and self._file.exists():
                with self._file.open("ab") as file:
                    file.write(lines)
            elif lines:
                with replacing(self._file) as scratch:
                    earlier = self._file.read_bytes() if self._file.exists() else b""
                    scratch.write_bytes(earlier + lines)
            self._pending.clear()


def _is_log(file: Location) -> bool:
    is_long_enough = file.is_file() and stat(file).size >= len(_HEADER)
    return is_long_enough and read_range(file, 0, len(_HEADER)) == _HEADER


@contextmanager
def _attached(handler: logging.Handler) -> Iterator[None]:
    """Send weakshot's records to `handler` during the block. A console replaces any outer one.

    Meanwhile, records do not reach the root logger, which would print them a second time.
    """
    level, propagate = logger.level, logger.propagate
    replaced = [other for other in logger.handlers if type(other) is type(handler) is _Console]
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    logger.handlers = [*(other for other in logger.handlers if other not in replaced), handler]
    try:
        yield
    finally:
        logger.handlers = [*(other for other in logger.handlers if other is not handler), *replaced]
        logger.setLevel(level)
        logger.propagate = propagate
        handler.flush()


def logging_to_console(*, verbose: bool = False, quiet: bool = False) -> AbstractContextManager:
    """Return a context in which messages are printed to standard error.

    With `verbose`, every record is printed with its time, level and rank. Otherwise `quiet` prints
    only errors.
    """
    handler = _Console(logging.DEBUG if verbose else logging.ERROR if quiet else logging.INFO)
    handler.setFormatter(_Formatter(detailed=verbose))
    return _attached(handler)


@contextmanager
def logging_to_folder(folder: Location) -> Iterator[None]:
    """Append every record to the folder's log.txt, and then any error that ends the block."""
    with _attached(handler := _LogFile(folder)):
        versions = ", ".join(" ".join(pair) for pair in library_versions().items())
        logger.debug("Started on %s with %s", socket.gethostname(), versions)
        try:
            yield
        except BaseException:
            ending = {"levelno": logging.ERROR, "levelname": "ERROR", "msg": traceback.format_exc()}
            handler.handle(logging.makeLogRecord(ending))  # The caller prints it its own way.
            raise
        logger.debug("Finished")
