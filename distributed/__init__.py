"""Placement: the Ray cluster, DeepSpeed, the training loop, checkpoints and sharded maps."""
