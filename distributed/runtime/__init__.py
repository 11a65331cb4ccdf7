"""What one process needs to run work. Nothing here imports Ray.

- `devices`: the `WorkerContext`, choosing a device, and setting a network up on it.
- `memory`: measuring peak memory, and tuning the allocator.
- `signals`: stopping at a checkpoint on SIGTERM or Ctrl-C.
- `tracing`: profiler traces of a few steps.
"""
