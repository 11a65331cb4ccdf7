"""How a command uses each of its paths, which tells `submit` what to check and what to ship."""

from collections.abc import Sequence
from typing import NamedTuple


class PathUse(NamedTuple):
    """Marks, in its annotation, a parameter that holds paths. `submit` reads these marks."""

    is_output: bool = False
    is_source: bool = False
    """Whether it may be a table of images, which must then travel with it."""
    on_workers: bool = False
    """Whether the workers read it where it lies."""
    may_be_name: bool = False
    """Whether it may be a name instead, as a backbone may. It is then a path only if it exists."""
    suffixes: Sequence[str] = ()
    """If there are any, it is a path exactly when it ends in one of them."""


INPUT, OUTPUT, SOURCE = PathUse(), PathUse(is_output=True), PathUse(is_source=True)
NAME_OR_INPUT = PathUse(may_be_name=True)
