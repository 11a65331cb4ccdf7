"""The export command: a run's cleaned set or its model, in forms that other tools read.

- `command.py`: choosing the format, and checking --out.
- `cleaned.py`: selecting the trusted images, and finding them in their sources.
- `writers.py`, `onnx_model.py`: writing those images, and writing the model.
"""

from weakshot.jobs.inference.export.command import export

__all__ = ["export"]
