"""What a run does with the user's review, and what it leaves for the next one.

- `verdicts.py`: matching the verdicts to the web images, and keeping them.
- `classes.py`: merging and dropping classes.
- `gallery.py`: the index from which the review app reads the images and their features.
"""
