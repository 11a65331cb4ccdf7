"""The methods. Each is a module whose `judge(job)` returns a `Verdict`."""

from typing import NamedTuple


class Method(NamedTuple):
    module: str
    needs: tuple[str, ...] = ()
    """The sets that it needs besides the web images."""


METHODS = {
    "simtrans": Method("simtrans", needs=("base",)),
    "plain": Method("plain"),
}
"""The default is the first whose needs are met."""
