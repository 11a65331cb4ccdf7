"""Runs the CUDA branches without a GPU. It is no GPU run, and no figure from it is a GPU's.

Values stay on the CPU. Each storage is tagged with the device that it was asked for, `.device` and
`torch.cuda` answer from the tags, and every operator is checked as CUDA would check it. That shows
mixed devices, NumPy calls on device tensors, waits for the device, and the bytes allocated there.
It says nothing of speed, the order of streams, nvJPEG, cuDNN, NCCL or CUDA's rounding.

To run any command under it: python tests/support/simulated_cuda.py run --web ...
"""

import threading
import traceback
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch._dynamo  # It inspects torch as it is imported, so that must precede the patches.
from pytest import MonkeyPatch  # noqa: PT013
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

aten = torch.ops.aten
HOST, GPU = torch.device("cpu"), torch.device("cuda", 0)
UNDECIDED = "undecided"
"""The tag of a tensor that C++ made like another, whose device it could not know."""
FACTORIES = ("zeros", "ones", "empty", "full", "arange", "eye", "linspace")
FACTORIES += ("rand", "randn", "randint", "randperm")
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
PRODUCTS = {aten.mm, aten.mv, aten.bmm, aten.addmm, aten.dot, aten.matmul}
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_REAL = torch._C.TensorBase


class _PerThread(threading.local):
    suspended = False
    stream = None
    """None is the default stream."""


class Simulation(TorchDispatchMode):
    device, is_real = GPU, False

    def __init__(self):
        super().__init__()
        self.allocated = self.peak = 0
        self.waits = []
        """The thread and the place of each wait for the default stream."""
        self.interpret = False
        """Whether kernels run in Triton's interpreter, which is exact but takes seconds a call."""
        self.thread = _PerThread()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if operator.namespace == "weakshot":  # Our operators' Python bodies are checked too.
            views = torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.ADInplaceOrView, False)
            with _Watching(self), views:  # A handler would otherwise hide views from autograd.
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        inputs = _tensors([*args, *kwargs.values()])
        device = self._check(operator, args, inputs)
        if (asked := kwargs.get("device")) is not None and asked.type == "cuda":
            device, kwargs["device"] = GPU, HOST
        result = operator(*args, **kwargs)
        given = [*map(_storage, inputs)]
        for tensor in _tensors(result if isinstance(result, tuple | list) else [result]):
            if not any(_storage(tensor) is other for other in given) or _tag(tensor) is UNDECIDED:
                self.put_on(tensor, device)
        return result

    def _check(self, operator, args, inputs):
        """Raise as CUDA would, and return the results' device."""
        tags, kind = [*map(_tag, inputs)], operator.overloadpacket
        if GPU not in tags:
            return HOST if HOST in tags else UNDECIDED
        if kind is aten.copy_:
            if HOST in tags:
                self.transfer(args[1], non_blocking=args[2:] == (True,))
            return GPU
        strays = [
            tensor for tensor, tag in zip(inputs, tags, strict=True) if tag == HOST and tensor.ndim
        ]
        reads = bool(READS_VALUES & set(operator.tags))
        if kind in INDEXING:  # Indices may come from the host, at the cost of a wait.
            indices = _tensors(args[1])
            reads = bool(strays) or any(indice.dtype == torch.bool for indice in indices)
            strays = [stray for stray in strays if not any(stray is index for index in indices)]
        if strays or (tags[0] == HOST and operator._schema.is_mutable):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"cuda:0 and cpu, in {operator}"
            )
        if operator.namespace == "mkldnn" or (kind in PRODUCTS and not args[0].is_floating_point()):
            raise NotImplementedError(f"CUDA has no {operator} for {args[0].dtype}")
        if reads:
            self.wait(operator)
        return GPU

    def put_on(self, tensor, device):
        storage = _storage(tensor)
        if device == GPU and _tag(tensor) != GPU:
            self._count(storage.nbytes())
            weakref.finalize(storage, self._count, -storage.nbytes())
        storage.simulated_device = device
        return tensor

    def transfer(self, source, non_blocking):
        if not (non_blocking and getattr(_storage(source), "simulated_pinned", False)):
            self.wait("a copy between the host and the device")

    def wait(self, cause):
        if self.thread.stream is None:
            frames = (f for f, _ in traceback.walk_stack(None))
            ours = next((f for f in frames if f.f_globals["__name__"].startswith("weakshot")), None)
            where = ours and f"{ours.f_code.co_filename}:{ours.f_lineno}"
            self.waits.append((threading.current_thread(), f"{cause} at {where}"))

    @contextmanager
    def no_waiting(self):
        """As torch.cuda.set_sync_debug_mode("error"), for this thread."""
        self.waits.clear()
        yield
        if found := [text for thread, text in self.waits if thread is threading.current_thread()]:
            raise RuntimeError(f"called a synchronizing CUDA operation: {found[0]}")

    @contextmanager
    def suspended(self):
        """For the code that stands in for the device, to which all tensors are the CPU's."""
        before, self.thread.suspended = self.thread.suspended, True
        try:
            with _disable_current_modes():
                yield
        finally:
            self.thread.suspended = before

    def holds(self, tensor):
        return not self.thread.suspended and _tag(tensor) == GPU

    def reset_peak(self, device=None):
        self.peak = self.allocated

    def _count(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)


class _Watching(TorchDispatchMode):
    """A mode belongs to one thread, and is off within its own handler. This one passes on."""

    def __init__(self, simulation):
        super().__init__()
        self.simulation = simulation

    def __torch_dispatch__(self, *call, **named):
        return self.simulation.__torch_dispatch__(*call, **named)


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found += [] if value.is_meta else [value]
        elif isinstance(value, tuple | list):
            found += _tensors(value)
    return found


def _storage(tensor):
    if tensor.layout == torch.strided:
        return tensor.untyped_storage()
    with _disable_current_modes():
        return (tensor._values() if tensor.is_sparse else tensor.values()).untyped_storage()


def _tag(tensor):
    return getattr(_storage(tensor), "simulated_device", HOST)


def _is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


def _default_device():
    """Within `with torch.device(...)`, torch's own function would call the patched `tensor`."""
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in reversed(modes) if isinstance(mode, DeviceContext)), HOST)


def _patch_tensors(patch, simulation):
    class Move(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor, device, non_blocking):
            ctx.origin = tensor.device
            simulation.transfer(tensor, non_blocking)
            with simulation.suspended():
                return simulation.put_on(tensor.clone(), device)

        @staticmethod
        def backward(ctx, grad):
            return grad.to(ctx.origin), None, None

    def to(tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = (args[0].device, args[0].dtype)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if _is_cuda(device) != simulation.holds(tensor) and device is not None:
            tensor = Move.apply(tensor, GPU if _is_cuda(device) else HOST, non_blocking)
        device = None if _is_cuda(device) else device
        return _REAL.to(tensor, device, dtype, copy=copy, memory_format=layout)

    def numpy(tensor, *, force=False):
        if simulation.holds(tensor) and not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        tensor = tensor.cpu()
        with simulation.suspended():
            return _REAL.numpy(tensor, force=force)

    def tolist(tensor):
        tensor = tensor.cpu()
        with simulation.suspended():
            return _REAL.tolist(tensor)

    def pin_memory(tensor):
        _storage(pinned := tensor.clone()).simulated_pinned = True
        return pinned

    def new_tensor(like, data, dtype=None, device=None):
        return torch.tensor(data, dtype=dtype or like.dtype, device=device or like.device)

    def deep_copy(tensor, memo, real=torch.Tensor.__deepcopy__):
        with simulation.suspended():
            copied = real(tensor, memo)
        return simulation.put_on(copied, _tag(tensor))

    methods = {method.__name__: method for method in (to, numpy, tolist, pin_memory, new_tensor)}
    methods |= {
        "device": property(lambda t: GPU if simulation.holds(t) else _REAL.device.__get__(t)),
        "is_cuda": property(simulation.holds),
        "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
        "cpu": lambda tensor: tensor.to(HOST),
        "cuda": lambda tensor: tensor.to(GPU),
        "__deepcopy__": deep_copy,
    }
    for name, method in methods.items():
        patch.setattr(torch.Tensor, name, method, raising=False)

    def factory(real):
        def make(*args, device=None, **kwargs):
            device = device or _default_device()
            made = real(*args, device=HOST if _is_cuda(device) else device, **kwargs)
            return simulation.put_on(made, GPU if _is_cuda(device) else HOST)

        return make

    def from_data(real):
        def make(data, dtype=None, device=None, requires_grad=False, **kwargs):
            if not isinstance(data, torch.Tensor):
                device, kwargs["device"] = device or _default_device(), HOST
            made = real(data, dtype=dtype, **kwargs)
            made = made if device is None else made.to(device)
            return made.requires_grad_() if requires_grad else made

        return make

    for name in FACTORIES:
        patch.setattr(torch, name, factory(getattr(torch, name)))
    for name in ("tensor", "as_tensor"):
        patch.setattr(torch, name, from_data(getattr(torch, name)))


class _Stream:
    def __init__(self, device=None):
        self.synchronize, self.is_capturing = lambda: None, lambda: False


def _patch_runtime(patch, simulation):
    @contextmanager
    def stream(new_stream):
        simulation.thread.stream = new_stream
        try:
            yield
        finally:
            simulation.thread.stream = None

    card = SimpleNamespace(name="simulated CUDA", total_memory=80 << 30, major=9, minor=0)
    answers = dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True)
    answers |= dict.fromkeys(("_lazy_init", "init", "set_device", "manual_seed_all", "empty_cache"))
    answers |= {"device_count": 1, "current_device": 0, "is_current_stream_capturing": False}
    answers |= {"get_device_properties": card, "get_device_name": card.name}
    answers |= {"current_stream": None, "device_of": nullcontext()}
    for name, answer in answers.items():
        patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    patch.setattr(torch.accelerator, "current_stream", _Stream)
    patch.setattr(torch.cuda, "stream", stream)
    patch.setattr(torch.cuda, "Stream", _Stream)
    patch.setattr(torch.cuda, "synchronize", lambda *_: simulation.wait("synchronize"))
    patch.setattr(torch.cuda, "memory_allocated", lambda *_: simulation.allocated)
    patch.setattr(torch.cuda, "max_memory_allocated", lambda *_: simulation.peak)
    patch.setattr(torch.cuda, "reset_peak_memory_stats", simulation.reset_peak)
    patch.setattr(torch.Tensor, "record_stream", lambda *_: None, raising=False)
    start_autocast, run_thread = torch.autocast.__init__, threading.Thread._bootstrap_inner

    def autocast(self, device_type, *args, **kwargs):
        start_autocast(self, "cpu", *args, **kwargs)

    def watched(thread):
        with _Watching(simulation):
            run_thread(thread)

    patch.setattr(torch.autocast, "__init__", autocast)
    patch.setattr(threading.Thread, "_bootstrap_inner", watched)


@contextmanager
def simulated_cuda():
    """Within the block, this process has one GPU. Yields the `Simulation`."""
    from simulated_libraries import patch_decoders, patch_kernels

    simulation = Simulation()
    with ExitStack() as stack:
        patch = stack.enter_context(MonkeyPatch.context())
        for apply in (patch_kernels, patch_decoders, _patch_tensors, _patch_runtime):
            apply(patch, simulation)
        yield stack.enter_context(simulation)


if __name__ == "__main__":
    from weakshot.__main__ import main

    with simulated_cuda():
        main()
