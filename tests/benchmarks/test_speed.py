import importlib.util
import json
import runpy
import sys
import time
import zipfile
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from weakshot.benchmarks.gpu_check import main as gpu_check
from weakshot.benchmarks.harness import publish
from weakshot.benchmarks.harness.timing import OURS, Bench, Case, Check, WrongResult
from weakshot.benchmarks.speed import job
from weakshot.benchmarks.speed.suite import run_groups
from weakshot.data_pipes.images.decoders import installed

ROOT = Path(__file__).parents[2]


def bench(group, tmp_path):
    run_groups([group], tmp_path / "out.json", (said := []).append, rounds=1, quick=True)
    return json.loads((tmp_path / "out.json").read_text()), "".join(said)


@pytest.mark.parametrize(
    ("group", "cases"),
    [
        ("embed", 1),
        ("host", 5),
        ("pairs", 4),
        ("graph", 3),
        ("loader", 2),
        ("train", 2),
        ("startup", 2),
    ],
)
def test_a_group_checks_times_and_records_its_cases(group, cases, tmp_path):
    record, printed = bench(group, tmp_path)
    assert len(record["cases"]) >= cases
    assert record["machine"]["versions"]["torch"] in torch.__version__
    for case in record["cases"]:
        assert f"{case['check']['what']}: {case['check']['error']:.2g}" in printed
        assert all(side["turns"] == [side["seconds"]] for side in case["sides"].values())
        assert case["ceiling"]["share"] > 0
        assert case["name"] in printed
    if group == "loader":
        named = any("webdataset" in entry["why"] for entry in record["skipped"])
        assert named != installed("webdataset")


def test_the_whole_job_is_timed_beside_its_quality(tmp_path, monkeypatch):
    pytest.importorskip("pydantic")
    pytest.importorskip("cleanlab")

    def in_this_process(module, *arguments):  # Each Python would import for a quarter of a minute.
        monkeypatch.setattr(sys, "argv", [module, *map(str, arguments)])
        began = time.perf_counter()
        with suppress(SystemExit):
            runpy.run_module(module, run_name="__main__")
        return time.perf_counter() - began

    monkeypatch.setattr(job, "_command", in_this_process)
    record, printed = bench("job", tmp_path)
    (case,) = record["cases"]
    ours, peer, grown = (case["sides"][name] for name in (OURS, job.PEER, job.GROWN))
    assert case["ratio"] == peer["seconds"] / ours["seconds"]
    assert min(side["quality"]["auroc"] for side in (ours, peer)) > 0.7
    assert sum(ours["stages"].values()) == pytest.approx(ours["seconds"])
    assert "load backbone" in ours["stages"].keys() - grown["stages"].keys()
    assert f"top-1 {peer['quality']['top1']:.1f}" in printed


def test_sides_take_turns_and_the_ratio_is_to_the_fastest_peer(tmp_path, monkeypatch):
    clock, order = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def side(name, *seconds):
        turns = iter(seconds)

        def call():
            order.append(name)
            clock[0] += next(turns)

        return {name: call}

    sides = side(OURS, 2, 9, 1) | side("slow", 20, 20, 20) | side("fast", 6, 6, 6)
    case = Case("", "", Check("", 0, 0), sides, "bare", others=side("bare", 1, 1, 1))
    result = Bench(torch.device("cpu"), tmp_path, 3).time(case)
    assert order == [OURS, "slow", "fast", "bare"] * 3
    assert (result["peer"], result["ratio"], result["ceiling"]["share"]) == ("fast", 3, 0.5)
    assert result["sides"][OURS]["spread"] == 4


def test_a_wrong_kernel_is_not_timed(tmp_path, monkeypatch):
    from weakshot.core.ops.pairwise import cpu

    right = cpu.max_sums
    monkeypatch.setattr("weakshot.benchmarks.speed.suite.local_gpus", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(cpu, "max_sums", lambda *inputs: 1.1 * right(*inputs))
    with pytest.raises(WrongResult, match="logits"):
        bench("pairs", tmp_path)
    assert json.loads((tmp_path / "out.json").read_text())["cases"] == []


def test_the_docs_show_the_stored_results():
    made = publish.pages(ROOT / "benchmarks" / "results", ROOT / "docs" / "figures.md")
    assert {path: path.read_text(encoding="utf-8") for path in made} == made, "make speed-docs"


def test_gpu_check_records_every_test_around_a_crash_and_takes_wheels(tmp_path, monkeypatch):
    (tmp_path / "test_a.py").write_text(
        "import os, pytest\npytestmark = pytest.mark.cuda\n"
        "def test_good(): import brought\ndef test_crash(): os.abort()\n"
        "def test_bad(): assert 0\ndef test_later(): pass\n"
    )
    (tmp_path / "test_b.py").write_text("import absent_package\n")
    with zipfile.ZipFile(tmp_path / "brought.whl", "w") as wheel:
        wheel.writestr("brought.py", "")
    monkeypatch.setattr(gpu_check, "PARTS", {"tests": 1})
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def record(seconds):
        given = Namespace(tests=tmp_path, wheels=tmp_path, out=tmp_path / "out.json", rehearse=True)
        with pytest.raises(SystemExit, match="True"):
            gpu_check.check(Namespace(**vars(given), seconds=seconds))
        return json.loads(given.out.read_text())

    found = record(200)
    assert found["tests_passed"] == 2
    assert "absent_package" in found["skipped"][0]["why"]
    failed = [failure["what"].partition("::")[2] for failure in found["failed"]]
    assert failed == ["test_crash", "test_bad"]
    assert "stopped" in record(0)["failed"][0]["why"]


def test_the_ceilings_kernel_does_one_multiply_add_a_step(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    spec = importlib.util.find_spec("weakshot.benchmarks.harness.ceiling_cuda")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    values = torch.full((module.BLOCK,), 0.01)
    module.spin[(1,)](values, 64, module.BLOCK)
    assert values.tolist() == pytest.approx([0.01 * 1.01**64] * module.BLOCK, rel=1e-4)
