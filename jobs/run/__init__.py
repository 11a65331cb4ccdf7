"""The main job. Start at `run.py`, which calls the other modules in order."""
