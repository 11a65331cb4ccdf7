"""One module and its optimiser, on plain torch. This is the reference for the DeepSpeed engine."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from weakshot.core.settings import OptimizerSettings
from weakshot.distributed.runtime.devices import to_channels_last

MOMENTUM = 0.9
_STATE_KEYS = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum_buffer",)}


class Engine:
    """Owns one module's optimiser. Parameters under `backbone.` have their own learning rate."""

    def __init__(self, module: nn.Module, settings: OptimizerSettings) -> None:
        self.module = module
        self.optimizer = _optimizer(module, settings)
        self._rates = [group["lr"] for group in self.optimizer.param_groups]
        self._keys = _STATE_KEYS[settings.optimizer]
        self._earlier: list[Tensor] = []
        self._arrange()

    def accumulate(self, loss: Tensor) -> None:
        """Keep the gradient of a part of the next update's loss. The ranks exchange nothing yet."""
        # Unlike `backward`, this runs none of DeepSpeed's hooks.
        gradients = torch.autograd.grad(loss, [*self.module.parameters()], materialize_grads=True)
        if self._earlier:
            torch._foreach_add_(self._earlier, gradients)
        else:  # A gradient may be a view of another, and must have its parameter's layout.
            pairs = zip(self.module.parameters(), gradients, strict=True)
            self._earlier = [torch.empty_like(p).copy_(gradient) for p, gradient in pairs]

    def update(self, loss: Tensor, rate: float) -> None:
        """Backpropagate and take one optimiser step, at `rate` times the peak learning rates.

        `loss` is this rank's part. The gradient is that of the sum over all ranks.
        """
        for group, peak in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * peak
        self._step(loss)
        self._earlier = []

    def state(self) -> dict[str, Tensor]:
        """Return the optimiser's state by "parameter/key", unsharded, so any group can load it."""
        return {
            f"{name}/{key}": self._get(parameter, key)
            for name, parameter in self.module.named_parameters()
            for key in self._keys
        }

    def load_state(self, state: Mapping[str, Tensor], steps: int) -> None:
        """Restore what `state` returned after `steps` steps."""
        # Optimisers allocate their state in the first step, so take one that changes nothing.
        self.update(0 * torch.stack([p.sum() for p in self.module.parameters()]).sum(), 0)
        for name, parameter in self.module.named_parameters():
            for key in self._keys:
                self._set(parameter, key, state[f"{name}/{key}"].to(parameter.device))
        for values in self.optimizer.state.values():
            if "step" in values:
                values["step"].fill_(steps)

    def close(self) -> None:
        """Release what the engine holds."""

    def _arrange(self) -> None:
        """Finish setting up, once the optimiser exists. DeepSpeed wraps the module here."""
        to_channels_last(self.module)

    def _restore_earlier(self, scale: int = 1) -> None:
        """Put the accumulated gradients where the backward pass adds to them."""
        for parameter, gradient in zip(self.module.parameters(), self._earlier, strict=False):
            parameter.grad = gradient.mul_(scale) if scale != 1 else gradient

    def _step(self, loss: Tensor) -> None:
        self._restore_earlier()
        loss.backward()
        # A parameter that the loss does not reach, such as DINOv2's mask token, gets a zero
        # gradient, as it does under DeepSpeed. torch would skip it, and keep no state to save.
        for parameter in self.module.parameters():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _get(self, parameter: Tensor, key: str) -> Tensor:
        return self.optimizer.state[parameter][key]

    def _set(self, parameter: Tensor, key: str, value: Tensor) -> None:
        self.optimizer.state[parameter][key].copy_(value)


def _optimizer(module: nn.Module, settings: OptimizerSettings) -> torch.optim.Optimizer:
    backbone: list[Tensor] = []
    head: list[Tensor] = []
    for name, parameter in module.named_parameters():
        (backbone if name.startswith("backbone.") else head).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": parameters, "lr": rate, "weight_decay": settings.weight_decay}
        for parameters, rate in ((backbone, settings.backbone_rate), (head, settings.lr))
        if parameters
    ]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=MOMENTUM)
    return torch.optim.AdamW(groups, fused=True)
