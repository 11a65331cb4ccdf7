"""Locks that a dead holder cannot keep: the kernel's on a disk, and a lease at a URL."""

import fcntl
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.remote import Remote

LEASE_SECONDS = 20.0
"""A lease that stays unchanged for this long has no holder. No two clocks are compared."""
_RENEWALS = 8
_POLL_SECONDS = 0.2

Busy = Callable[[str], None]
"""Told once who holds the lock. It raises to give up, or returns to wait."""


def locked(path: Location, busy: Busy) -> AbstractContextManager[None]:
    return _leased(path, busy) if isinstance(path, Remote) else _flocked(path, busy)


def _holder() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


@contextmanager
def _flocked(path: Path, busy: Busy) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    told = False
    while True:
        with path.open("a+b", 0) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not told:
                    busy(os.pread(file.fileno(), 200, 0).decode(errors="replace") or "a process")
                told = True
                time.sleep(_POLL_SECONDS)
                continue
            if not os.fstat(file.fileno()).st_nlink:  # Its holder removed it after we opened it.
                continue
            try:
                file.truncate(0)
                file.write(_holder().encode())
                yield
            finally:
                path.unlink(missing_ok=True)
            return


@contextmanager
def _leased(path: Remote, busy: Busy) -> Iterator[None]:
    mine = f"{_holder()}\n{secrets.token_hex(8)}\n".encode()
    _take_lease(path, mine, busy)
    released = threading.Event()

    def is_mine() -> bool:
        return (_read(path) or b"").startswith(mine)

    def renew() -> None:
        while not released.wait(LEASE_SECONDS / _RENEWALS):
            with suppress(OSError):  # The work itself will meet any lasting fault.
                if is_mine():
                    path.write_bytes(mine + secrets.token_hex(8).encode())

    renewing = threading.Thread(target=renew, name="weakshot-lease", daemon=True)
    renewing.start()
    try:
        yield
    finally:
        released.set()
        renewing.join()
        with suppress(OSError):
            if is_mine():
                path.unlink()


def _take_lease(path: Remote, mine: bytes, busy: Busy) -> None:
    seen, since, told = None, 0.0, False
    path.parent.mkdir()
    while True:
        with suppress(FileExistsError):
            if seen is None:
                return path.write_bytes(mine, mode="create")
        if (held := _read(path)) == mine:  # A request was repeated after its answer got lost.
            return
        if held != seen:
            if held is not None and seen is not None and not told:
                busy(held.decode(errors="replace").partition("\n")[0])
                told = True
            seen, since = held, time.monotonic()
        elif time.monotonic() - since > LEASE_SECONDS:
            path.unlink(missing_ok=True)
        if seen is not None:
            time.sleep(LEASE_SECONDS / _RENEWALS / 4)


def _read(path: Remote) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
