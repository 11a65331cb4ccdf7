"""The CUDA kernels, as far as they can be checked without a GPU."""

import importlib.util
import re
import subprocess

import pytest
import torch

triton = pytest.importorskip("triton")


def load_kernels():
    """A fresh copy, since Triton picks the interpreter when a kernel is defined."""
    spec = importlib.util.find_spec("weakshot.core.pairwise.cuda")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 70, 131), (67, 130, 9)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-4)])
def test_in_the_interpreter(shape, dtype, tolerance, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    kernels = load_kernels()
    rows, columns, hidden = shape
    a, b, w, g = (
        torch.randn(size, dtype=dtype)
        for size in ((rows, hidden), (columns, hidden), (hidden,), (rows, columns))
    )
    got = [kernels.max_sums(a, b, w) + b @ w, *kernels.mask_sums(a, b, g)]
    sums = a.double()[:, None] + b.double()
    masked = g.double()[..., None] * (sums > 0)
    wanted = [sums.relu() @ w.double(), masked.sum(1), masked.sum(0)]
    torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance, check_dtype=False)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", ["max_kernel", "mask_kernel"])
def test_compiles_without_spills(name, capability, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernels = load_kernels()
    kernel = getattr(kernels, name)
    signature = dict(
        zip(kernel.arg_names, ["*fp32"] * 4 + ["i32"] * 4 + ["constexpr"], strict=True)
    )
    # What a launch tells the compiler: aligned pointers, and sizes padded to whole tiles.
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(6)}
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel, signature, {"TILE": kernels.TILE}, aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": kernels.WARPS},
    )
    ptx = compiled.asm["ptx"]
    (tmp_path / "kernel.ptx").write_text(ptx)
    target = re.search(r"\.target (sm_\w+)", ptx)[1]
    assert target.startswith(f"sm_{capability}")
    command = [triton.knobs.nvidia.ptxas.path, "-v", f"--gpu-name={target}", "kernel.ptx"]
    report = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stderr
    assert re.findall(r"(\d+) bytes spill (?:stores|loads)", report) == ["0", "0"]
    # A poor layout shows as shuffles through shared memory, and as a load for every term.
    assert compiled.metadata.shared == 0
    sass = compiled.asm["sass"]
    assert sass.count("LDG") < 0.5 * len(re.findall("FMNMX|FSETP", sass))
