import os

import pytest

from weakshot.data_pipes import threads

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "wanted"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("4:memory:/a\n3:cpu,cpuacct:/docker/a\n0::/", V1 | {"cpu/cpu.cfs_quota_us": "800000"}, 8),
        ("3:cpu:/\n2:cpuset:/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, 64),
    ],
)
def test_a_quota_bounds_the_cores(tmp_path, monkeypatch, membership, files, wanted):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(threads, "_HIERARCHY", tmp_path)
    monkeypatch.setattr(threads, "_scheduled_cores", lambda: 64)
    monkeypatch.setattr(os, "environ", {})
    threads.limit_thread_pools()
    assert threads.available_cores() == int(os.environ.get("OMP_NUM_THREADS", 64)) == wanted
