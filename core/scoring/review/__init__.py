"""Helping a person to review a scored set. It uses NumPy alone, since torch is slow to import.

- `learner.py`: scoring all images again from the answers so far, and choosing the next questions.
- `likeness.py`: the images that look like a given one, and groups of images that look alike.
"""

SCALE = 127
"""Features here are unit vectors times this, in int8."""
