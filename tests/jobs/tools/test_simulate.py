from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from weakshot.jobs.tools.simulate import Noise, plant


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.floats(0, 0.4), st.floats(0, 0.5), st.booleans(), st.integers(0, 99))
def test_planted_noise_has_its_stated_shares_and_stays_in_its_groups(
    flips, outliers, circular, seed
):
    true, groups = np.arange(4000) % 20, np.arange(20) // 4
    task = plant(
        true, [*map(str, range(20))], groups, Noise(flips, outliers, circular, 5, 3, 0.2, seed)
    )
    web, moved = task.roles == "web", (task.given != true) & ~task.is_outlier
    assert (moved[web].mean(), task.is_outlier[web].mean()) == pytest.approx(
        (flips, outliers), abs=0.01
    )
    assert not moved[~web].any()
    assert (groups[task.given[moved]] == groups[true[moved]]).all()
    assert not circular or ((task.given - true)[moved] % 4 == 1).all()
    novel, base, foreign = (
        {*true[mask]} for mask in (task.roles == "test", task.roles == "base", task.is_outlier)
    )
    assert (len(novel), len(novel) + len(base) + len(foreign)) == (8, 20)
    assert {*task.given[web]} == novel
    assert Counter(true[task.roles == "clean"]) == dict.fromkeys(novel, 3)


def test_images_become_a_task_whose_truth_matches_its_files(
    command, write_classes, tmp_path, rows_of
):
    source = write_classes(tmp_path / "clean", range(8), 12)
    (source / "kind0" / "broken.jpg").write_text("no picture")
    options = ("--novel", 3, "--shots", 2, "--flips", 0.25, "--out", tmp_path / "task")
    status, printed, _ = command("simulate", source, *options)
    assert (status, "1 skipped" in printed) == (0, True)
    truth = rows_of(tmp_path / "task" / "truth.csv")
    assert {tmp_path / "task" / row["path"] for row in truth} == {*tmp_path.glob("task/web/*/*")}
    for row in truth:
        assert (tmp_path / "task" / row["path"]).read_bytes() == (
            source / row["origin"]
        ).read_bytes()
        assert row["given"] == row["path"].split("/")[1]
        assert row["true"] in ("", row["origin"].split("/")[0])
    assert "is not empty" in command("simulate", source, *options)[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--flips", 20), "shares, such as 0.2"),
        (("--novel", 9), "too few for 9"),
        (("--novel", 8), "Lower --outliers or --novel"),
        (("--shots", 9), "leave no web image"),
        (("--groups", "groups.csv"), "lack '1'"),
    ],
)
def test_an_impossible_task_is_refused(command, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    np.savez("clean.npz", features=np.eye(80), labels=np.arange(80) % 8)
    (tmp_path / "groups.csv").write_text("class,group\n0,a\n")
    status, _, error = command("simulate", "clean.npz", "--out", "task", *options)
    assert (status, message in error, (tmp_path / "task").exists()) == (2, True, False)
