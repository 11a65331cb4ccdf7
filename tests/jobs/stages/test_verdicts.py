"""A run directory keeps its verdicts, and applies them until the user says otherwise."""

import csv
import shutil

import pyarrow.parquet as pq
import pytest

import weakshot


@pytest.fixture
def web(task, tmp_path):
    return shutil.copytree(task / "web", tmp_path / "web")


@pytest.fixture
def run(run_task, web, tmp_path):
    """run(*lines): reviews with those lines if any, and returns the images without weight."""

    def run(*lines, **settings):
        file = tmp_path / "review.csv"
        file.write_text("\n".join(["source,verdict,new_label", *lines]))
        quick = {"method": "plain", "base": None, "test": None, "epochs": 1, "web": web}
        done = run_task(tmp_path / "run", reviewed=file if lines else None, **quick | settings)
        file.unlink()
        run.notes = " ".join(done.metrics["notes"])
        return dropped(done)

    return run


def dropped(run):
    rows = pq.read_table(run.out / "scores.parquet").to_pylist()
    return {row["source"] for row in rows if not row["weight"]}


def kept(tmp_path):
    rows = csv.DictReader((tmp_path / "run/verdicts.csv").read_text().splitlines())
    return {row["source"]: row["verdict"] for row in rows}


A, B = "kind0/wrong0.jpg", "kind1/wrong0.jpg"


def test_later_runs_apply_and_extend_the_review_without_its_file(run, tmp_path):
    assert run(f"{A},wrong") == run(seed=1) == {A}
    assert "1 verdicts of earlier reviews apply" in run.notes
    assert run(f"{B},wrong") == {A, B}
    config = tmp_path / "run/config.yaml"
    assert dropped(weakshot.run(config=config, out=tmp_path / "other", quiet=True)) == {A, B}


def test_a_verdict_is_changed_by_a_later_one_and_withdrawn_by_none_or_by_deletion(run, tmp_path):
    run(f"{A},wrong", f"{B},wrong")
    assert (run(f"{A},right"), kept(tmp_path)) == ({B}, {A: "right", B: "wrong"})
    assert (run(f"{A},none"), kept(tmp_path)) == ({B}, {B: "wrong"})
    (tmp_path / "run/verdicts.csv").unlink()
    assert dropped(weakshot.run(config=tmp_path / "run/config.yaml", quiet=True)) == set()


def test_a_verdict_waits_while_its_image_is_gone_or_is_another_picture(run, web, photo, tmp_path):
    run(f"{A},wrong")
    away = (web / A).rename(tmp_path / "away.jpg")
    assert run() == set()
    photo(0).save(web / A)
    assert (run(), "now holds another picture" in run.notes) == (set(), True)
    away.replace(web / A)
    assert run(pack__short_side=24, pack__quality=50) == {A}


def test_a_kept_verdict_whose_class_is_gone_does_not_block_the_run(run, web, tmp_path):
    run(f"{A},relabel,kind3", f"{B},wrong")
    shutil.rmtree(web / "kind3")
    assert (run(), kept(tmp_path)) == ({B}, {A: "relabel", B: "wrong"})


def test_a_users_own_column_in_the_kept_file_is_never_dropped(run, tmp_path):
    run(f"{A},wrong")
    file = tmp_path / "run/verdicts.csv"
    file.write_text(text := file.read_text().replace("thumbnail", "thumbnail,comment"))
    assert run(seed=1) == {A}
    with pytest.raises(weakshot.UsageError, match="a column of your own, `comment`"):
        run(f"{B},wrong")
    assert file.read_text() == text


@pytest.mark.parametrize("method", ["auto", "gcn", "plain"])
def test_train_label_goes_with_the_weight_under_every_method(run, task, tmp_path, method):
    run(f"{A},relabel,kind3", method=method, clean=task / "everything")
    rows = pq.read_table(tmp_path / "run/scores.parquet").to_pylist()
    labels = {row["source"]: (row["label"], row["train_label"]) for row in rows}
    assert (labels[A], labels["kind1/right9.jpg"]) == (("kind0", "kind3"), ("kind1", "kind1"))
    assert all(row["train_label"] for row in rows)
