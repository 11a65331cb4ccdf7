"""What stages share: the `Splits` that they read, and the `RunContext` that runs them."""

from weakshot.jobs.pipeline.context import RunContext
from weakshot.jobs.pipeline.splits import (
    EVALUATION_ROLES,
    SkippedFile,
    Splits,
    trained_classes,
    training_roles,
)

__all__ = [
    "EVALUATION_ROLES",
    "RunContext",
    "SkippedFile",
    "Splits",
    "trained_classes",
    "training_roles",
]
