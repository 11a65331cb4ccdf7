"""SIGTERM: work that can save itself is asked to, and any other work ends at once."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

asked = threading.Event()
"""Whether this process's work should save itself and raise `Stopped`."""
_patient = 0


class Stopped(SystemExit):
    def __init__(self, code: int = 128 + signal.SIGTERM) -> None:
        super().__init__(code)


def check() -> None:
    if asked.is_set():
        raise Stopped


@contextmanager
def on_sigterm() -> Iterator[None]:
    """Take over SIGTERM, unless the program has a handler of its own."""
    if not _on_main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        asked.clear()


@contextmanager
def patiently() -> Iterator[None]:
    """Here SIGTERM only sets `asked`, which the block must watch."""
    global _patient
    _patient += 1
    try:
        yield
    finally:
        _patient -= 1
    if not _patient:
        check()


@contextmanager
def shielded() -> Iterator[None]:
    """Keep our handler from Ray's, and the processes that start here deaf to SIGTERM.

    A scheduler signals a whole process group, whose workers must outlive that to checkpoint.
    """
    handler = signal.getsignal(signal.SIGTERM)
    with patiently():
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            yield
        finally:
            if _on_main_thread() and handler is not None:
                signal.signal(signal.SIGTERM, handler)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _handle(number: int, frame: object) -> None:
    again = asked.is_set()  # Then it is already on its way out.
    asked.set()
    if not (_patient or again):
        raise Stopped


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
