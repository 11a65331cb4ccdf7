"""Train image classifiers from noisy web images, and find the wrong ones."""

__version__ = "0.1.0"
