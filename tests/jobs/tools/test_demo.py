import re


def test_the_default_method_wins_in_the_demo(demo):
    folder, printed = demo
    without, denoised = map(float, re.findall(r"denoising \((?:plain|auto)\): ([\d.]+)%", printed))
    assert 100 - denoised < (100 - without) * 2 / 3
    wrong, _, flagged, both = map(int, re.findall(r"\d+", printed)[:4])
    assert 2 * both / (wrong + flagged) > 0.85
    assert f"Report: {folder / 'runs/demo/run/report.html'}" in printed
