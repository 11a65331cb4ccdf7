"""The networks.

- `backbones`: image backbones from timm and transformers.
- `classifier`: the backbone-plus-head `Network`, and the classifier's head.
- `calibration`: the temperature and the "none of these" that a saved model adds to its head.
- `pca`: an optional projection of frozen features.
- `simnet`: SimNet's factored head and its discriminator.
- `simnet_reference`: the same head as the paper draws it, for tests and benchmarks.
"""
