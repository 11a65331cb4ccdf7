import logging
import re

import pytest


@pytest.fixture
def run(command, task, small, tmp_path):
    options = [f"--set={name}={value}" for name, value in small.items()]
    options += ["--web", task / "web", "--method=plain", "--epochs=1"]
    return lambda *more, out=tmp_path: command("run", *options, "--out", out, *more)


def test_the_log_keeps_every_command_and_the_error_that_ended_one(run, tmp_path):
    _, _, said = run()
    status, _, verbose = run("--set=train.lr=1e38", "--epochs=3", "--verbose")
    log = (tmp_path / "log.txt").read_text()
    assert (status, log.count("Started on"), log.count("Finished\n")) == (2, 2, 1)
    assert re.search(r"(?m)^20\S+ INFO \[driver\] embed web: reused$", log)
    assert re.search(r"(?s)ERROR \[driver\] Traceback.*Training diverged", log)
    assert ("building" in said, "DEBUG [driver] train classifier: building" in verbose) == (
        False,
        True,
    )
    assert (said.count("pack web: "), verbose.count("pack web: ")) == (1, 1)
    assert "Traceback" not in verbose
    assert logging.getLogger("weakshot").handlers == []


@pytest.mark.parametrize("mine", ["", "my notes, which are longer than the header\n"])
def test_a_log_of_the_users_stays(run, tmp_path, mine):
    (tmp_path / "log.txt").write_text(mine)
    assert run()[0] == 0
    assert (tmp_path / "log.txt").read_text() == mine
    assert "pack web" in (tmp_path / "log-2.txt").read_text()


def test_a_log_at_a_url_grows_too(run, s3):
    assert [run(f"--seed={seed}", out=s3.bucket)[0] for seed in range(2)] == [0, 0]
    assert (s3.bucket / "log.txt").read_bytes().count(b"Finished\n") == 2


def test_a_quiet_run_prints_nothing_and_still_logs(run_task, tmp_path, capsys):
    run_task(tmp_path, method="plain", epochs=1)
    assert capsys.readouterr() == ("", "")
    assert "pack web" in (tmp_path / "log.txt").read_text()
