"""This process's memory: its peak over a stretch of work, and what becomes of freed blocks."""

import ctypes
import gc
import platform
import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from weakshot.core.progress import Peak

_STATM = Path("/proc/self/statm")
_POLL_SECONDS = 0.02
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# mallopt's parameter numbers, from glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


def in_use() -> Peak:
    """Return the memory in use now. Without Linux's /proc, the host's figure is its peak."""
    host = _record()
    if sys.platform == "linux":
        host = int(_STATM.read_text().split()[1]) * resource.getpagesize()
    return Peak(host, torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0)


@contextmanager
def watch_memory() -> Iterator[Peak]:
    """Yield a `Peak` that holds the block's peak memory once the block has ended.

    A thread polls the host's figure. The kernel's high-water mark could be reset instead, but
    `time -v` and schedulers read that too.
    """
    peak, record, ended = in_use(), _record(), threading.Event()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()

    def poll() -> None:
        while not ended.wait(_POLL_SECONDS):
            peak.host = max(peak.host, in_use().host)

    poller = threading.Thread(target=poll, name="weakshot-memory", daemon=True)
    poller.start()
    try:
        yield peak
    finally:
        ended.set()
        poller.join()
    gpu = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    # If the high-water mark rose during the block, it is exact where polling may miss a spike.
    peak.include(Peak(_record() if _record() > record else in_use().host, gpu))


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Make glibc keep freed memory for reuse during the block.

    By default it returns large allocations to the kernel at once, so each training step on a CPU
    would page-fault on all its activations.
    """
    _tune({_MMAP_MAX: 0, _TRIM_THRESHOLD: -1})
    try:
        yield
    finally:
        # Tuning stops glibc adapting its thresholds, so leave them where it would have ended.
        _tune({_MMAP_MAX: 65_536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20})
        release_freed_memory()


@contextmanager
def freeing_cycles() -> Iterator[None]:
    """Free the reference cycles that the block made, which may hold a network and its optimiser.

    Older objects are set aside meanwhile, since a pass over all of torch's takes half a second.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        gc.unfreeze()


def release_freed_memory() -> None:
    """Return the heap's free pages to the kernel. Without glibc, this does nothing."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def _tune(options: dict[int, int]) -> None:
    if _GLIBC:
        for option, value in options.items():
            _GLIBC.mallopt(option, value)


def _record() -> int:
    """Return the process's peak resident bytes. Linux reports KiB, and macOS bytes."""
    maximum = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return maximum if sys.platform == "darwin" else maximum << 10
