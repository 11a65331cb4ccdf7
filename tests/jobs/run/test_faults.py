import csv
import errno
from pathlib import Path

import pytest
import torch

from weakshot import UsageError
from weakshot.data_pipes.storage.files import read_table
from weakshot.data_pipes.storage.weights import WEIGHTS, load_tensors
from weakshot.jobs.output.targets import exclusively


def test_a_second_command_on_a_folder_is_refused_and_a_stale_lock_is_not(
    run_task, command, task, tmp_path
):
    with exclusively(tmp_path):
        with pytest.raises(UsageError, match=r"is in use by process \d+"):
            run_task(tmp_path, method="plain")
        status, _, said = command("pack", task / "web", "--out", tmp_path)
        assert (status, "is in use by" in said) == (2, True)
    (tmp_path / ".weakshot-lock").write_text("process 1 on a dead host")
    assert run_task(tmp_path, method="plain", epochs=1).metrics["images"] == 20


def test_divergence_gives_the_step_and_the_ids_of_its_samples(run_task, tmp_path):
    known = read_table(run_task(tmp_path, method="plain", epochs=1).out / "scores.parquet")
    with pytest.raises(UsageError, match=r"loss was nan at step \d\. Its samples have") as error:
        run_task(tmp_path, method="plain", train__lr=1e39, train__batch_size=10)
    (file,) = tmp_path.glob("store/classifier/*/diverged.csv")
    rows = list(csv.DictReader(file.read_text().splitlines()))
    sources = dict(zip(known["id"].to_pylist(), known["source"].to_pylist(), strict=True))
    assert [sources[int(row["id"])] for row in rows] == [row["source"] for row in rows]
    assert (len(rows), rows[0]["id"] in str(error.value)) == (10, True)


def test_a_full_disk_names_the_file_and_the_run_resumes(run_task, tmp_path, monkeypatch):
    options = {"method": "plain", "epochs": 6, "engine__checkpoint_seconds": 0}
    whole, write = run_task(tmp_path / "whole", **options), Path.write_bytes

    def fill_up(path, data):
        if [*path.parent.glob("checkpoint-*3.safetensors")]:
            write(path, data[:100])
            path = Path("/dev/full")
        return write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_up)
        with pytest.raises(OSError, match=r"checkpoint-0+4") as error:
            run_task(tmp_path / "cut", **options)
    assert (error.value.errno, [*tmp_path.rglob("*.tmp")]) == (errno.ENOSPC, [])
    resumed = run_task(tmp_path / "cut", **options)
    got, wanted = (load_tensors(run.out / "model" / WEIGHTS) for run in (resumed, whole))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_doctor_tries_this_host_and_gives_a_remedy(command, tmp_path, monkeypatch):
    status, report, _ = command("doctor", "--storage", tmp_path)
    assert (status, "read and write" in report, "ok   kernel" in report) == (0, True, True), report
    assert not [*tmp_path.iterdir()]
    monkeypatch.setenv("WEAKSHOT_CACHE_DIR", "/dev/null/cache")
    status, report, _ = command("doctor", "--storage", tmp_path / "not" / "mounted")
    assert (status, report.count("FAIL"), "Set WEAKSHOT_CACHE_DIR" in report) == (1, 2, True)
