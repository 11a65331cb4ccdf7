import re

from weakshot.jobs.tools import demo


def test_denoising_wins_in_the_demo(command, tmp_path, monkeypatch):
    # Two workers are slow beside other tests. test_ray_workers.py compares them with one.
    monkeypatch.setitem(demo.SETTINGS, "workers", 1)
    status, out, _ = command("demo", "--out", tmp_path)
    assert status == 0
    without, denoised = map(float, re.findall(r"denoising \(\w+\): ([\d.]+)%", out))
    assert 100 - denoised < (100 - without) / 2 < 10
    assert f"Report: {tmp_path / 'simtrans' / 'report.html'}" in out
    assert (tmp_path / "simtrans" / "report.html").exists()
