"""Locks that a dead holder cannot keep: the kernel's on a disk, and a lease at a URL."""

import fcntl
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from weakshot.data_pipes.storage.locations import Location, lineage
from weakshot.data_pipes.storage.remote import Remote, write_guards

LEASE_SECONDS = 20.0
"""A lease that stays unchanged for this long has no holder. No two clocks are compared."""
_RENEWALS = 8  # In each LEASE_SECONDS, so that a few slow or failed requests lose no lease.
_POLL_SECONDS = 0.2

Busy = Callable[[str], None]
"""Called once with who holds a lock that is taken. It raises to give up, or returns to wait."""


class LeaseLost(OSError):
    """Another process has taken over a lease that this one held."""

    pass


@dataclass(frozen=True)
class Lease:
    """The right to write under `covers`, while the object at `path` starts with `owner`."""

    path: Remote
    owner: bytes
    covers: Location

    def __call__(self, target: Remote) -> None:
        """Refuse a write that the lease no longer allows. It is one of the `write_guards`."""
        if self.covers not in lineage(target):
            return
        with suppress(FileNotFoundError):
            if self.path.read_bytes().startswith(self.owner):
                return
        raise LeaseLost(
            f"Another command took over {self.covers} while this one was suspended or cut off, so "
            "this one writes nothing more there"
        )

    def renew(self) -> bool:
        """Change the object, to show that its holder lives. False if it is no longer ours."""
        version, held = _read(self.path)
        fresh = self.owner + secrets.token_hex(8).encode()
        return held.startswith(self.owner) and self.path.write_if(version, fresh)


def locked(path: Location, busy: Busy, covers: Location | None = None) -> AbstractContextManager:
    """Return a context manager that waits for the lock at `path`, and holds it.

    Args:
        path: The lock's file, which exists only while the lock is held or its holder has died.
        busy: Called if another process holds the lock.
        covers: The folder that the lock protects, by default the one that holds `path`. At a URL,
            writes under it raise `LeaseLost` once the lease has been taken over.
    """
    if isinstance(path, Remote):
        return _leased(path, busy, covers or path.parent)
    return _flocked(path, busy)


def held_leases() -> list[Lease]:
    """Return the leases that this process writes under, to be sent along with work."""
    return [guard for guard in write_guards if isinstance(guard, Lease)]


@contextmanager
def writing_under(leases: Sequence[Lease]) -> Iterator[None]:
    """Check these leases before each write. Workers do so with those of their driver."""
    write_guards.extend(leases)
    try:
        yield
    finally:
        for lease in leases:
            write_guards.remove(lease)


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
def _leased(path: Remote, busy: Busy, covers: Location) -> Iterator[None]:
    lease = Lease(path, f"{_holder()}\n{secrets.token_hex(8)}\n".encode(), covers)
    _take(lease, busy)
    released = threading.Event()

    def keep() -> None:
        while not released.wait(LEASE_SECONDS / _RENEWALS):
            with suppress(OSError):  # The work itself will meet any lasting fault.
                lease.renew()

    renewing = threading.Thread(target=keep, name="weakshot-lease", daemon=True)
    renewing.start()
    try:
        with writing_under([lease]):
            yield
    finally:
        released.set()
        renewing.join()
        with suppress(OSError):
            if lease.renew():  # Then nobody can take it before it is deleted.
                path.unlink()


def _take(lease: Lease, busy: Busy) -> None:
    """Wait until the lease is absent or has stopped being renewed, and then claim it."""
    seen, since, told = None, 0.0, False
    lease.path.parent.mkdir()
    while True:
        version, held = _read(lease.path)
        if held.startswith(lease.owner):  # A request was repeated after its answer got lost.
            return
        if held != seen:
            # Only a lease that changes has a live holder, so a stale one is not reported.
            if held and seen and not told:
                busy(held.decode(errors="replace").partition("\n")[0])
                told = True
            seen, since = held, time.monotonic()
        is_free = version is None or time.monotonic() - since > LEASE_SECONDS
        # Of several that find it free, the condition lets only one have it.
        if is_free and lease.path.write_if(version, lease.owner):
            return
        time.sleep(LEASE_SECONDS / _RENEWALS / 4)


def _read(path: Remote) -> tuple[str | None, bytes]:
    """The version comes first, so a write on its condition fails if the content is out of date."""
    try:
        return path.stat().version, path.read_bytes()
    except FileNotFoundError:
        return None, b""
