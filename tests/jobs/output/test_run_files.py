"""A run directory changes as a whole, and only when it is the one that the user meant."""

import errno
import shutil
from itertools import count
from pathlib import Path

import pytest
import yaml

import weakshot
from weakshot.data_pipes.storage.locations import locate
from weakshot.data_pipes.storage.remote import Remote, write_guards

QUICK = {"method": "plain", "base": None, "epochs": 1}


def results(out):
    if isinstance(out, Remote):
        names = out.descendants()
    else:
        names = [str(file.relative_to(out)) for file in out.rglob("*") if file.is_file()]
    return {
        name: (out / name).read_bytes()
        for name in names
        if not name.startswith(("store", ".", "log"))
    }


def seed_of(out):
    return yaml.safe_load((out / "config.yaml").read_bytes())["seed"]


@pytest.fixture(params=["disk", "url"])
def out(request, tmp_path):
    return tmp_path / "run" if request.param == "disk" else locate(f"memory://{tmp_path.name}/run")


@pytest.fixture
def fail_after(out, monkeypatch):
    """fail_after(n): the storage is full once n files of the run have been written or moved."""
    left = [float("inf")]

    def spend(target):
        if str(target).startswith(str(out)):
            left[0] -= 1
            if left[0] < 0:
                raise OSError(errno.ENOSPC, "No space left on device")

    def guarded(kind, name):
        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda self, other: (spend(self), real(self, other))[1])

    assert not write_guards
    for kind, name in ((Path, "replace"), (Remote, "replace"), (Remote, "upload")):
        guarded(kind, name)
    return lambda files: left.__setitem__(0, files)


def test_a_rerun_that_fails_at_any_write_leaves_the_old_results_or_the_new(
    run_task, out, fail_after, tmp_path
):
    def run(seed):
        return run_task(out, seed=seed, store=tmp_path / "store", **QUICK)

    outcomes = set()
    run(0)
    for files in count(0, 2):
        before, seed = results(out), 1 - seed_of(out)
        fail_after(files)
        try:
            run(seed)
        except OSError:
            fail_after(float("inf"))
        else:
            break
        left = results(out)
        outcomes.add(left == before)
        if left != before:  # The new results were committed, so a reader finds them whole.
            assert "metrics.json" not in left or seed_of(out) == seed
            assert left.get("model/model.safetensors") != before["model/model.safetensors"]
            weakshot.load(out / "model")
            assert (seed_of(out), len(results(out))) == (seed, len(before))
    assert outcomes == {True, False}


def test_a_rerun_keeps_the_files_that_a_user_put_there(run_task, tmp_path):
    run_task(tmp_path, **QUICK)
    mine = [tmp_path / name for name in ("notes.txt", "model/card.md", "tensorboard/plot.png")]
    for file in mine:
        file.write_text("mine")
    run_task(tmp_path, seed=1, **QUICK)
    assert {file.read_text() for file in mine} == {"mine"}
    assert len([*tmp_path.glob("tensorboard/**/events*")]) == 1


@pytest.fixture
def original(run_task, tmp_path):
    return run_task(tmp_path / "run", store=tmp_path / "run/kept", **QUICK).out


@pytest.mark.parametrize("records_its_folder", [True, False])
def test_a_copied_runs_config_reruns_the_copy(original, tmp_path, records_its_folder):
    if not records_its_folder:
        config = original / "config.yaml"
        config.write_text(config.read_text().partition("written_in")[0])
    copy, before = shutil.copytree(original, tmp_path / "copy"), results(original)
    assert weakshot.run(config=copy / "config.yaml", seed=1, quiet=True).out == copy
    assert (results(original), seed_of(copy)) == (before, 1)


def test_a_moved_runs_config_reruns_it_where_it_is(original, tmp_path):
    moved = original.rename(tmp_path / "moved")
    assert weakshot.run(config=moved / "config.yaml", seed=1, quiet=True).out == moved
    assert not original.exists()


def test_a_config_copied_out_of_its_run_needs_an_out(original, tmp_path):
    loose, before = (
        shutil.copy(original / "config.yaml", tmp_path / "trial.yaml"),
        results(original),
    )
    with pytest.raises(weakshot.UsageError, match=r"would overwrite .*run\. Say where"):
        weakshot.run(config=loose, seed=1, quiet=True)
    assert results(original) == before
    assert weakshot.run(config=loose, out=tmp_path / "new", quiet=True).out == tmp_path / "new"


def test_an_out_that_the_user_typed_into_a_runs_config_is_obeyed(original, tmp_path):
    config = original / "config.yaml"
    config.write_text(config.read_text().replace(f"out: {original}", f"out: {tmp_path / 'new'}"))
    for seed in (1, 2):
        assert weakshot.run(config=config, seed=seed, quiet=True).out == tmp_path / "new"
