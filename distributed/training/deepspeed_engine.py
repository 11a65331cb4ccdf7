"""One module and its optimiser, on DeepSpeed with ZeRO stage 0, 1 or 2."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor, nn

from weakshot.core.settings import OptimizerSettings
from weakshot.core.world import World
from weakshot.distributed.training.engine import Engine

# DeepSpeed's autotuner imports MLflow if it can, which takes each worker longer than all the rest.
_hides_mlflow = sys.modules.setdefault("mlflow", None) is None  # type: ignore[arg-type]
try:
    import deepspeed
    from deepspeed.accelerator import get_accelerator
    from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state
finally:
    if _hides_mlflow:
        del sys.modules["mlflow"]

# On a CPU, DeepSpeed would spend over a minute compiling its shared-memory collectives.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.utils.logger.setLevel(logging.ERROR)

# DeepSpeed's default buckets take 2 GB each, and leave nothing to overlap.
_BUCKET_VALUES = 1 << 23


class DeepSpeedEngine(Engine):
    """An `Engine` for several ranks, at the ZeRO stage `zero`.

    Objectives call the unwrapped module, so DeepSpeed only reduces the gradients and steps.
    """

    def __init__(
        self, module: nn.Module, settings: OptimizerSettings, world: World, zero: int
    ) -> None:
        self._world, self._zero = world, zero
        super().__init__(module, settings)

    def close(self) -> None:
        self._engine.destroy()

    def _arrange(self) -> None:
        config = {
            "train_micro_batch_size_per_gpu": 1,  # Required, but used only for DeepSpeed's logs.
            "gradient_clipping": 0.0,  # The default is 1.
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": self._zero,
                "compute_grad_norm": not self._zero,  # Only clipping needs it, and it syncs.
                "reduce_bucket_size": _BUCKET_VALUES,
                "overlap_comm": self._world.device.type == "cuda",
            },
        }
        # DeepSpeed would make a second group of all ranks, with torch's time limit and not ours.
        deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD
        self._engine = deepspeed.initialize(
            model=self.module, optimizer=self.optimizer, config=config
        )[0]
        # ZeRO flattens parameters, so past stage 0 only the activations are channels-last.
        if self._zero == 0:
            super()._arrange()

    def _step(self, loss: Tensor) -> None:
        self._restore_earlier(self._world.size)  # DeepSpeed averages over ranks.
        with self._without_waiting():
            self._engine.backward(loss * self._world.size)
        self._engine.step()
        if self._zero and self._engine.global_steps == 1:
            # ZeRO links parameters to their state after the first group's step, when later groups
            # have no state yet. Unlinked, theirs could be neither saved nor restored.
            self._engine.optimizer._hp_optimizer_states_linked = False
            self._engine.optimizer._lazy_init_hp_params_optimizer_state()

    @contextmanager
    def _without_waiting(self) -> Iterator[None]:
        """Have the GPU wait for ZeRO's overlapped reductions, where the host would wait for it.

        ZeRO ends each backward pass by synchronising the device. The host could then queue neither
        the optimiser's kernels nor the next step's until the GPU had run dry.
        """
        optimizer, accelerator = self._engine.optimizer, get_accelerator()
        if not (self._zero and optimizer.overlap_comm):
            yield
            return
        stream = accelerator.current_stream()
        accelerator.synchronize = lambda: stream.wait_stream(optimizer.reduction_stream)
        try:
            yield
        finally:
            del accelerator.synchronize

    def _get(self, parameter: Tensor, key: str) -> Tensor:
        if self._zero == 0:
            return super()._get(parameter, key)
        return safe_get_full_optimizer_state(parameter, key)

    def _set(self, parameter: Tensor, key: str, value: Tensor) -> None:
        if self._zero == 0:
            super()._set(parameter, key, value)
        else:
            safe_set_full_optimizer_state(parameter, value, key)
