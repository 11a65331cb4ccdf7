import re

import pytest


@pytest.mark.ray
@pytest.mark.timeout(600)
def test_the_demo_trains_on_two_deepspeed_workers_and_denoising_wins(command, tmp_path):
    import torch

    if torch.cuda.is_available():
        pytest.skip("the demo's worker count follows the GPUs")
    status, out, err = command("demo", "--out", tmp_path)
    assert status == 0
    assert "on 2 Ray workers with DeepSpeed" in err
    without, denoised = map(float, re.findall(r"denoising \(\w+\): ([\d.]+)%", out))
    assert denoised > without + 3 > 50
    assert f"Report: {tmp_path / 'simtrans' / 'report.html'}" in out
    assert (tmp_path / "simtrans" / "report.html").exists()
