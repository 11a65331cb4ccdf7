"""What a method concludes about the web images, and the choice of method."""

from collections.abc import Collection
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from weakshot.core.errors import UsageError
from weakshot.jobs.job import Job
from weakshot.jobs.methods import METHODS
from weakshot.jobs.stages.classifier import Guidance
from weakshot.jobs.stages.scores import Scores


@dataclass(frozen=True)
class Verdict:
    scores: Scores
    guidance: Guidance = field(default_factory=Guidance)
    metrics: dict[str, Any] = field(default_factory=dict)


def choose_method(name: str | None, given: Collection[str]) -> str:
    """Check the named method against the sets that were given, or pick the default for them."""
    possible = [key for key, method in METHODS.items() if all(n in given for n in method.needs)]
    if name is None:
        return possible[0]
    if name not in METHODS:
        raise UsageError(f"Unknown method {name!r}. Choose from {', '.join(METHODS)}.")
    if name not in possible:
        needs = " and ".join(f"--{role}" for role in METHODS[name].needs)
        raise UsageError(
            f"The method {name} needs {needs}. Give that, or use --method {possible[0]}."
        )
    return name


def judge(job: Job) -> Verdict:
    assert job.config.method is not None
    return import_module(f"{__package__}.{METHODS[job.config.method].module}").judge(job)
