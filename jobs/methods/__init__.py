"""The methods that `--method` chooses from. To add one, write its file and add a line here."""

from collections.abc import Collection
from pkgutil import resolve_name

from weakshot.core.errors import UsageError
from weakshot.jobs.methods.base import Method

DEFAULT = "auto"
METHODS = {
    "auto": "auto:AUTO",
    "simtrans": "simtrans:SIMTRANS",
    "simnoipro": "relevance:SIMNOIPRO",
    "gcn": "relevance:GCN",
    "plain": "plain:PLAIN",
    "mlp": "relevance:MLP",
    "label-propagation": "relevance:LABEL_PROPAGATION",
    "similarity": "relevance:SIMILARITY",
    "beta-weighting": "relevance:BETA_WEIGHTING",
    "clean-prototype": "relevance:CLEAN_PROTOTYPE",
}
"""From each name to its `Method`, as `module:variable` in this package."""


def method_named(name: str | None) -> Method:
    """The method of a config's `method`, in which None stands for the default."""
    if (name := DEFAULT if name is None else name) not in METHODS:
        raise UsageError(f"Unknown method {name!r}. Choose from {', '.join(METHODS)}.")
    return resolve_name(f"{__name__}.{METHODS[name]}")


def choose_method(name: str | None, given: Collection[str]) -> str:
    """Check the named method against the roles that were `given`, and return its name."""
    missing = (f"--{role}" for role in method_named(name).needs if role not in given)
    if needs := " and ".join(missing):
        raise UsageError(f"The method {name} needs {needs}. Give that, or use --method {DEFAULT}.")
    return name or DEFAULT
