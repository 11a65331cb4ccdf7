"""The simulation must object where CUDA does. With a GPU, these hold CUDA to the same claims."""

import threading

import pytest
import torch

from weakshot.core.ops.transfer import to_device

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.arange(3.0)]),
        lambda x: torch.nn.Linear(3, 1)(x[None]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: x.numpy(),
    ],
)
def test_devices_may_not_mix_on_any_thread(cuda, mistake):
    x, raised = torch.ones(3, device=cuda.device), []

    def attempt():
        with pytest.raises((RuntimeError, TypeError), match="device") as error:
            mistake(x)
        raised.append(error)

    attempt()
    thread = threading.Thread(target=attempt)
    thread.start()
    thread.join()
    assert len(raised) == 2


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.tolist(),
        lambda x: bool(x[0]),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x[[0, 2]],
        lambda x: torch.ones(3).to(x.device),
        lambda x: x.new_tensor([1.0]),
    ],
)
def test_reads_and_pageable_copies_are_waits(cuda, wait):
    x = torch.ones(3, device=cuda.device)
    with cuda.no_waiting():
        (x * to_device(torch.ones(3).numpy(), cuda.device) * torch.tensor(2.0)).sum()
    with pytest.raises(RuntimeError, match="synchronizing"), cuda.no_waiting():
        wait(x)


def test_memory_is_counted_until_it_is_freed(cuda):
    before = torch.cuda.memory_allocated()
    x = torch.zeros(1 << 20, device=cuda.device)
    assert (x[1:].is_cuda, torch.cuda.memory_allocated() - before) == (True, 4 << 20)
    del x
    assert torch.cuda.memory_allocated() == before


def test_a_default_device_applies_as_it_must_for_transformers_to_load_weights(cuda):
    with torch.device("meta"):
        assert torch.tensor([1.0]).is_meta
        assert torch.zeros(1).is_meta
