"""A Ray Train worker group that stays up and takes one piece of work after another.

Starting a group costs far more than a small stage, so a run's stages share one. Ray Train's own
processes import this module, which is why torch is imported only inside the workers.
"""

import tempfile
from typing import Any

from ray.train import RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.config import FailureConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from weakshot.distributed.cluster.connect import Cluster


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs.


class _BackendConfig(BackendConfig):
    """No process group. TorchTrainer's would listen on every interface and query DNS."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class GroupOwner:
    """The actor that owns the group, which ends with it.

    A task would not do: cancelling one just as it ends fails a check in Ray, and kills the caller.
    """

    def run(self, count: int, cluster: Cluster, queue: Any, timeout: int) -> None:
        """Keep `count` ranks serving the queue until it says to stop.

        `timeout` is the limit on each collective, in seconds.
        """
        with tempfile.TemporaryDirectory(dir=cluster.scratch) as storage:
            DataParallelTrainer(
                lambda: _serve(cluster, queue, timeout),
                backend_config=_BackendConfig(),
                scaling_config=ScalingConfig(
                    num_workers=count,
                    use_gpu=cluster.gpu,
                    resources_per_worker={"CPU": cluster.threads},
                ),
                # Ray Train stores nothing of ours: checkpoints go to the run's store.
                run_config=RunConfig(
                    name="workers",
                    storage_path=storage,
                    # Or after a preemption it would wait, without end, for a group of this size.
                    failure_config=FailureConfig(max_preemption_failures=0),
                ),
            ).fit()


def _serve(cluster: Cluster, queue: Any, timeout: int) -> None:
    from weakshot.distributed.workers.worker_process import serve_as_rank

    serve_as_rank(cluster, queue, timeout)
