"""The error that stands for a user's mistake, and checks that raise it."""

import math
from collections.abc import Collection


class UsageError(ValueError):
    """A mistake in the input or the settings. The message names it and gives the remedy."""


def check_range(settings: object, low: float, high: float, *names: str) -> None:
    """Raise `UsageError` unless each named field of `settings` is finite and in [low, high].

    A field that is None passes, since None means "choose automatically".
    """
    for name in names:
        value = getattr(settings, name)
        if value is not None and not (low <= value <= high and math.isfinite(value)):
            allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise UsageError(f"{name} must be {allowed}, not {value}")


def some(names: Collection[str], maximum: int = 5) -> str:
    """Quote the first `maximum` names in sorted order and count the rest, for a message."""
    shown = ", ".join(repr(name) for name in sorted(names)[:maximum])
    return shown if len(names) <= maximum else f"{shown} and {len(names) - maximum:,} more"
