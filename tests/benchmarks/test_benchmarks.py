import re

import pytest

from weakshot.benchmarks import pairs


def test_the_speed_benchmark_checks_and_times_both_heads(capsys, monkeypatch):
    monkeypatch.setattr("weakshot.benchmarks.measure._LEAST_SECONDS", 0.01)
    pairs.speed(size=9, width=5, hidden=7, rounds=1)
    assert len(re.findall(r" s, \d+×", capsys.readouterr().out)) == 4


def test_the_memory_benchmark_reports_a_peak(capsys):
    pairs.memory(size=40, width=5, hidden=7)
    before, peak = map(float, re.findall(r"([\d.]+) GiB", capsys.readouterr().out))
    assert 0 < before <= peak


def test_auroc_counts_wrong_labels_and_outliers_as_positive(tmp_path):
    pytest.importorskip("pydantic")
    import pyarrow as pa
    import pyarrow.parquet as pq

    from weakshot.benchmarks.simtrans import auroc

    (tmp_path / "truth.csv").write_text(
        "path,given,true\nweb/1,a,a\nweb/2,a,b\nweb/3,a,\nweb/4,a,a\n"
    )
    scores = pa.table({"source": ["4", "3", "2", "1"], "score": [0.3, 0.1, 0.5, 0.9]})
    pq.write_table(scores, tmp_path / "scores.parquet")
    assert auroc(tmp_path, tmp_path) == 0.75
