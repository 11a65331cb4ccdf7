"""The one training loop, its two engines and its checkpoints.

- `loop`: runs any `Objective` over its streams, and resumes from checkpoints.
- `engine`: takes an optimiser step on plain torch.
- `deepspeed_engine`: takes the same step on DeepSpeed, across ranks.
- `checkpoints`: saves and restores the state of either engine.
"""
