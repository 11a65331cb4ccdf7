"""What one training step optimises. The one training loop runs any of these objectives.

- `base`: the contract between an objective and the loop.
- `classification`: the main classifier's objective.
- `similarity`: SimNet's objective.
- `losses`: the loss functions of both.
- `metrics`: top-k accuracy, and precision and recall over pairs.
"""
