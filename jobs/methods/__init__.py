"""The methods. Each names a module whose `judge(job)` returns a `Verdict`."""

from typing import Literal, NamedTuple


class Method(NamedTuple):
    module: str
    needs: tuple[str, ...] = ()
    """The sets that it needs besides the web images."""
    classifier: Literal["linear", "cosine", "prototype"] = "linear"
    """Its default on frozen features."""


_RELEVANCE = Method("relevance", needs=("clean",), classifier="cosine")

METHODS = {
    "simtrans": Method("simtrans", needs=("base",)),
    "simnoipro": _RELEVANCE,
    "gcn": _RELEVANCE,
    "plain": Method("plain"),
    "mlp": _RELEVANCE,
    "label-propagation": _RELEVANCE,
    "similarity": _RELEVANCE,
    "beta-weighting": _RELEVANCE,
    "clean-prototype": _RELEVANCE._replace(classifier="prototype"),
}
"""The default is the first whose needs are met."""
