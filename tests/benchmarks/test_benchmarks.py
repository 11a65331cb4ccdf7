import json
import re

import numpy as np
import pytest

from weakshot.benchmarks.system import pair_memory


def test_the_memory_benchmark_reports_a_peak(capsys):
    pair_memory.memory(size=40, width=5, hidden=7)
    before, peak = map(float, re.findall(r"([\d.]+) GiB", capsys.readouterr().out))
    assert 0 < before <= peak


def test_auroc_counts_wrong_labels_and_outliers_as_positive(tmp_path):
    pytest.importorskip("pydantic")
    import pyarrow as pa
    import pyarrow.parquet as pq

    from weakshot.benchmarks.quality.simtrans import auroc

    (tmp_path / "truth.csv").write_text(
        "path,given,true\nweb/1,a,a\nweb/2,a,b\nweb/3,a,\nweb/4,a,a\n"
    )
    scores = pa.table({"source": ["4", "3", "2", "1"], "score": [0.3, 0.1, 0.5, 0.9]})
    pq.write_table(scores, tmp_path / "scores.parquet")
    assert auroc(tmp_path, tmp_path) == 0.75


def test_bench_quality_runs_auto_and_its_peers(task, tmp_path, timm_folder):
    pytest.importorskip("cleanlab")
    from typer.testing import CliRunner

    from weakshot.__main__ import app

    for role in ("web", "test"):
        (tmp_path / role).symlink_to(task / role)
    rows = [(path.relative_to(task), path.parent.name) for path in task.glob("web/*/*")]
    lines = [f"{path},{label},{label * ('right' in path.name)}\n" for path, label in rows]
    (tmp_path / "truth.csv").write_text("path,given,true\n" + "".join(lines))
    options = [
        "--backbone",
        timm_folder[0],
        "--image-size",
        32,
        "--seeds",
        1,
        "--json",
        tmp_path / "q.json",
    ]
    result = CliRunner().invoke(
        app, ["bench", "quality", *map(str, [tmp_path, *options])], catch_exceptions=False
    )
    trials = json.loads((tmp_path / "q.json").read_text())["trials"]
    assert all(
        f"| {name} |" in result.stdout for name in ("auto", "cleanlab", "oracle", "plain, no noise")
    )
    assert min(trials[name][0]["auroc"] for name in ("auto", "cleanlab")) > 0.8
    assert trials["auto, no noise"][0]["flagged"] == 0


def test_bench_open_set_finds_a_left_out_class(command, task, tmp_path, timm_folder):
    pytest.importorskip("pydantic")
    for role in ("web", "test"):
        (tmp_path / role).symlink_to(task / role)
    options = ["--backbone", timm_folder[0], "--image-size", 32, "--seeds", 1]
    status, printed, _ = command("bench", "open-set", tmp_path, *options)
    top1, _, ece, _, auroc = map(float, re.findall(r"[\d.]+", printed.split("web alone")[1])[:5])
    assert (status, top1, ece < 0.05, auroc > 0.9) == (0, 100, True, True)


def test_planted_noise_has_about_its_stated_amount():
    pytest.importorskip("sklearn")
    from weakshot.benchmarks.quality.planted import KINDS, plant

    features, true = np.random.default_rng(0).normal(size=(6000, 8)), np.arange(6000) % 60
    for noise in KINDS.values():
        web, given, shots = plant(features, true, noise, 0)
        assert len({*web, *shots}) == len(web) + len(shots)
        wanted = 1 - (1 - noise.flips) * (1 - noise.outliers)
        assert np.mean(given != true[web]) == pytest.approx(wanted, abs=0.04)


def test_every_benchmark_is_a_command(command):
    pytest.importorskip("pydantic")
    from weakshot.benchmarks.cli import BENCHMARKS

    listed = command("bench", "--help")[1]
    for name in BENCHMARKS:
        assert f"\n  {name} " in listed
        status, usage, _ = command("bench", name, "--help")
        assert (status, f"bench {name} " in usage) == (0, True)


def test_a_benchmark_whose_files_cannot_travel_is_not_submitted(command, tmp_path):
    pytest.importorskip("ray")
    status, _, said = command(
        "submit", "--address=http://127.0.0.1:9", "--", "bench", "formats", tmp_path
    )
    assert (status, "Run it there" in said) == (2, True)
