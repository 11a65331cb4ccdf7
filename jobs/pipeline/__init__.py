"""What every stage takes besides the config.

- `splits.py`: `Splits`, the sets of images and what is known about them.
- `context.py`: `RunContext`, the store, workers and display, and the wrapper that runs a stage.
- `zero_shot.py`: the classifier that the class names give, as `Splits` carries it.
- `schedules.py`: the batch size, epochs and steps that follow from the size of the data.
"""

from weakshot.jobs.pipeline.context import RunContext
from weakshot.jobs.pipeline.splits import (
    EVALUATION_ROLES,
    SkippedFile,
    Splits,
    Views,
    trained_classes,
    training_roles,
)

__all__ = [
    "EVALUATION_ROLES",
    "RunContext",
    "SkippedFile",
    "Splits",
    "Views",
    "trained_classes",
    "training_roles",
]
