"""Finding and reading what the user gives.

- `sources.py`: opening a run's sources, and showing their classes.
- `class_names.py`: matching the names that sources spell differently.
- `review.py`, `class_verdicts.py`, `kept_verdicts.py`: a file of verdicts, and the run's own.
- `truth.py`, `noise.py`: a task's true labels, and planting wrong ones.
- `path_use.py`: the marks that tell `submit` which parameters hold paths.
"""
