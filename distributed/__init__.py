"""Where work runs. This is the only layer that imports Ray or DeepSpeed.

- `tasks`: packing, embedding, graphs and scoring, each spread over workers.
- `workers`: runs work in this process or on Ray, and recovers from failures.
- `training`: the training loop, its engines and its checkpoints.
- `cluster`: starts or joins a Ray cluster, and asks what it has.
- `runtime`: one process's device, memory, signals and traces.
- `settings`: the user's settings for all of these.

The "driver" is the process that runs the user's command and hands out the work.
"""
