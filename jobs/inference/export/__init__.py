"""The export command: a run's cleaned set or its model, in forms that other tools read."""

from weakshot.jobs.inference.export.command import export

__all__ = ["export"]
