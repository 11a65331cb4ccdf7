"""`Workers`, which runs work in this process or on Ray, and recovers from lost workers.

- `base`: the `Workers` interface, and its in-process form.
- `launch`: chooses between that and Ray.
- `ray_workers`: `RayWorkers`, which retries and regroups.
- `pool`: the driver's side of one set of Ray processes, an `ActorPool` or a `TrainGroup`.
- `worker_process`: the workers' side of both.
- `queue`: the `WorkQueue` actor through which the two sides talk.
- `train_group` and `collectives`: start the Ray Train workers and their process group.
- `failures`: diagnoses a failure from the workers' states and logs.
- `tune`: runs trials on Ray Tune.
- `network_check`: the all-reduce that `weakshot doctor` tries.
"""
