"""The commands beside the main job, one a file: `pack`, `yfcc`, `simulate`, `doctor`, `demo`.

`digits.py` makes the demo's data.
"""
