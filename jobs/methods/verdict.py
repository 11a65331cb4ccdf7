"""What a method concludes about the web images, and the choice of method."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

from weakshot.core.errors import UsageError
from weakshot.jobs.methods import DEFAULT, METHODS
from weakshot.jobs.methods.corrections import apply_review, spare_catch_all
from weakshot.jobs.pipeline.context import Job
from weakshot.jobs.stages.classifier import Guidance
from weakshot.jobs.stages.scores import Scores


@dataclass(frozen=True)
class Verdict:
    scores: Scores
    guidance: Guidance = field(default_factory=Guidance)
    metrics: dict[str, Any] = field(default_factory=dict)


def choose_method(name: str | None, given: Collection[str]) -> str:
    """Check the named method against the sets that were given."""
    name = DEFAULT if name is None else name
    if name not in METHODS:
        raise UsageError(f"Unknown method {name!r}. Choose from {', '.join(METHODS)}.")
    if needs := " and ".join(f"--{role}" for role in METHODS[name].needs if role not in given):
        raise UsageError(f"The method {name} needs {needs}. Give that, or use --method {DEFAULT}.")
    return name


def judge(job: Job) -> Verdict:
    """The method's verdict, corrected by what the user has said."""
    assert job.config.method is not None
    method = METHODS[job.config.method]
    verdict = import_module(f"{__package__}.{method.module}").judge(job)
    scores = verdict.scores
    if job.config.other is not None and method.by_likeness:
        scores = spare_catch_all(scores, job.config.other)
    if job.verified and "issue" not in scores.table.column_names:  # Or it took the review itself.
        scores = apply_review(scores, job)
    if scores is verdict.scores:
        return verdict
    return replace(verdict, scores=scores, guidance=replace(verdict.guidance, weights=scores))
