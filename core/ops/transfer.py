"""Sending values from the host without making it wait for the device."""

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Put an array on `device` without blocking.

    On a CPU, the tensor shares the array's memory. It is pinned first, since a copy from pageable
    memory would wait for the GPU's queued work.
    """
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
