"""PyTorch traces, for `--profile`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from weakshot.data_pipes.storage.files import replacing
from weakshot.data_pipes.storage.locations import Location

SKIPPED_STEPS, TRACED_STEPS = 3, 5  # Traces are large, and a few steps show the pattern.


@contextmanager
def tracing(file: Location | None, steps: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call before each of `steps` steps, and trace a few into `file`.

    The first steps are left out if there are enough, since they compile and tune kernels. If `file`
    is None, nothing is traced.
    """
    first, begun = min(SKIPPED_STEPS, max(0, steps - TRACED_STEPS)), 0
    with ExitStack() as stack:

        def before_step() -> None:
            nonlocal begun
            if file is not None and begun == first:
                stack.enter_context(_traced(file))
            elif begun == first + TRACED_STEPS:
                stack.close()
            begun += 1

        yield before_step


@contextmanager
def _traced(file: Location) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
        yield
    with replacing(file) as scratch:
        profiler.export_chrome_trace(str(scratch))
