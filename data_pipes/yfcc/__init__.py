"""Selecting photos from YFCC100M's metadata, in pieces that workers read side by side.

- `pieces`: cuts the large text files into pieces, and reads their lines.
- `photos`: parses a line, and matches its words against class names.
- `selection`: the task that selects the photos of one piece.
"""
