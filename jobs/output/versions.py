"""The versions of the libraries that results depend on."""

from importlib import metadata

from weakshot.core import __version__

_LIBRARIES = (
    *("torch", "torchvision", "timm", "numpy", "numba", "triton", "pillow", "pyarrow", "ray"),
    *("deepspeed", "transformers", "nvidia-dali-cuda120", "nvidia-dali-cuda130"),
)


def library_versions(*more: str) -> dict[str, str]:
    """Return the versions of weakshot, its main libraries and `more`, of those installed."""
    found = {
        name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES + more
    }
    return {"weakshot": __version__} | {name: d.version for name, d in found.items() if d}
