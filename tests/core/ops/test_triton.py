"""The CUDA kernels, as far as they can be checked without a GPU."""

import importlib.util
import itertools
import re
import subprocess

import pytest
import torch

triton = pytest.importorskip("triton")


def load_kernels():
    """A fresh copy, since Triton picks the interpreter when a kernel is defined."""
    spec = importlib.util.find_spec("weakshot.core.ops.pairwise.cuda")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 70, 131), (67, 130, 9)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-4)])
def test_in_the_interpreter(shape, dtype, tolerance, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    kernels = load_kernels()
    turns = itertools.count()

    def in_turn(launch, quantiles):  # Timing needs a driver. This makes each tiling win sometimes.
        launch()
        return [next(turns) % 5] * 3

    kernels.max_kernel.do_bench = kernels.mask_kernel.do_bench = in_turn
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


def test_every_tiling_gives_the_same_bits(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    kernels, results = load_kernels(), []
    a, b, w, g = torch.randn(3, 70), torch.randn(9, 70), torch.randn(70), torch.randn(3, 9)
    for config in list(kernels.max_kernel.configs):
        kernels.max_kernel.configs = kernels.mask_kernel.configs = [config]
        results.append([kernels.max_sums(a, b, w), *kernels.mask_sums(a, b, g)])
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)


@pytest.mark.parametrize(("capability", "tiling"), [(80, 0), *((90, n) for n in range(4))])
@pytest.mark.parametrize("name", ["max_kernel", "mask_kernel"])
def test_compiles_without_spills(name, capability, tiling, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernels = load_kernels()
    kernel, (down, across, warps) = getattr(kernels, name).fn, kernels.TILINGS[tiling]
    signature = dict(
        zip(kernel.arg_names, ["*fp32"] * 4 + ["i32"] * 5 + ["constexpr"] * 2, strict=True)
    )
    # What a launch tells the compiler: aligned pointers, and sizes padded to whole tiles.
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(6)}
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel, signature, {"DOWN": down, "ACROSS": across}, aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": warps},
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
    # A poor layout shows in the inner loop as shuffles, selects, or a load for every term.
    blocks = re.split(r"\nLBB\d+:|BRA.*", compiled.asm["sass"])
    loop = max(blocks, key=lambda block: len(re.findall("FMNMX|FSETP", block)))
    names = re.findall(r"\t(?:@!?U?P\d )?([A-Z0-9]+)", loop)
    useful = sum(name in ("FMNMX", "FFMA", "FSETP", "FADD") for name in names)
    assert useful > 0.6 * len(names)
    assert not {"STS", "LDS", "BAR", "SHFL"} & set(names)
