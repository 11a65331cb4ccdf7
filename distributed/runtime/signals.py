"""SIGTERM and Ctrl-C: work that can save itself is asked to, and any other work ends at once."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

asked = threading.Event()
"""Whether this process's work should save itself and then call `stop`."""
_DEFAULTS: dict[int, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}
_deferring, _interrupted = 0, False


class Stopped(SystemExit):
    """Raised for SIGTERM. Uncaught, it exits with the status that the signal would have given."""

    def __init__(self, code: int = 128 + signal.SIGTERM) -> None:
        super().__init__(code)


def stop() -> NoReturn:
    """Raise `KeyboardInterrupt` if Ctrl-C was pressed, and `Stopped` otherwise."""
    raise KeyboardInterrupt if _interrupted else Stopped


def check() -> None:
    """Call `stop` if a stop has been asked for. Loops that wait call this on each turn."""
    if asked.is_set():
        stop()


@contextmanager
def on_signals() -> Iterator[None]:
    """Take over SIGTERM and SIGINT, unless the program has a handler of its own."""
    global _interrupted
    taken = [
        n for n, usual in _DEFAULTS.items() if _on_main_thread() and signal.getsignal(n) == usual
    ]
    for number in taken:
        signal.signal(number, _handle)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, _DEFAULTS[number])
        if taken:
            asked.clear()
            _interrupted = False


@contextmanager
def deferred() -> Iterator[None]:
    """Within the block, a first signal only sets `asked`, which the block must watch.

    A stop that is still pending is raised when the outermost such block ends.
    """
    global _deferring
    _deferring += 1
    try:
        yield
    finally:
        _deferring -= 1
    if not _deferring:
        check()


@contextmanager
def shielded() -> Iterator[None]:
    """Wrap `ray.init`, so that our SIGTERM handler survives it and Ray's processes block SIGTERM.

    A scheduler signals a whole process group, whose workers must outlive that to checkpoint. They
    inherit the signal mask that is set here. Ray itself makes them ignore SIGINT.
    """
    handler = signal.getsignal(signal.SIGTERM)
    with deferred():
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            yield
        finally:
            if _on_main_thread() and handler is not None:
                signal.signal(signal.SIGTERM, handler)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _handle(number: int, frame: object) -> None:
    global _interrupted
    again, _interrupted = asked.is_set(), _interrupted or number == signal.SIGINT
    asked.set()
    if number == signal.SIGTERM:
        if not (_deferring or again):  # A repeated SIGTERM finds us already on the way out.
            stop()
    elif again or not _deferring:
        stop()
    else:
        with suppress(OSError):  # Not print: the signal may have come in the middle of one.
            os.write(2, b"\nSaving the work, then stopping. Ctrl-C again stops at once.\n")


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
