"""The methods. Each names a module whose `judge(job)` returns a `Verdict`."""

from typing import Literal, NamedTuple


class Method(NamedTuple):
    module: str
    needs: tuple[str, ...] = ()
    """The sets that it needs besides the web images."""
    classifier: Literal["linear", "cosine", "prototype"] = "linear"
    """Its default on frozen features."""
    by_likeness: bool = True
    """Whether it expects the images of every class to look alike."""


_RELEVANCE = Method("relevance", needs=("clean",), classifier="cosine")

DEFAULT = "auto"
METHODS = {
    "auto": Method("auto", classifier="cosine", by_likeness=False),
    "simtrans": Method("simtrans", needs=("base",)),
    "simnoipro": _RELEVANCE,
    "gcn": _RELEVANCE,
    "plain": Method("plain", by_likeness=False),
    "mlp": _RELEVANCE,
    "label-propagation": _RELEVANCE,
    "similarity": _RELEVANCE,
    "beta-weighting": _RELEVANCE,
    "clean-prototype": _RELEVANCE._replace(classifier="prototype"),
}
