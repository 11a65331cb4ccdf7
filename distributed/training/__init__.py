"""The one training loop, its two engines and its checkpoints."""
