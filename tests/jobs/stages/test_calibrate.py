import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import weakshot
from weakshot.core.objectives.metrics import calibration_error
from weakshot.data_pipes.storage.weights import WEIGHTS, load_calibrated_head, load_tensors

CENTRES = np.random.default_rng(0).normal(size=(8, 32))
CLASSES, STRANGER, JUNK = 6, 6, 7


def rows(kinds, spread, seed):
    return CENTRES[kinds] + np.random.default_rng(seed).normal(0, spread, (len(kinds), 32))


@pytest.fixture
def run(run_task, tmp_path):
    """Run on 600 web rows. Those of `junk` show no class, and `labels` renames the web rows."""

    def run(spread=0.7, junk=0, labels=None, test_seed=2, **settings):
        given, tested = np.arange(600) % CLASSES, np.arange(1200) % CLASSES
        web = rows(np.where(np.arange(600) < junk, JUNK, given), spread, 1)
        np.savez(tmp_path / "web.npz", features=web, labels=given if labels is None else labels)
        np.savez(tmp_path / "test.npz", features=rows(tested, spread, test_seed), labels=tested)
        sets = {"web": tmp_path / "web.npz", "test": tmp_path / "test.npz", "base": None}
        return run_task(tmp_path / "run", **sets | {"backbone": None} | settings)

    return run


def none_of(result, kinds, spread=0.7):
    table = weakshot.load(result.out).predict(rows(np.array(kinds), spread, 3))
    return table["none_of_these"].to_numpy()


@pytest.mark.parametrize("method", ["auto", "plain"])
def test_overlapping_classes_get_calibrated_probabilities_in_the_same_order(run, method):
    result, labels = run(spread=2, method=method), np.arange(1200) % CLASSES
    features = rows(labels, 2, 2).astype(np.float16)
    found = weakshot.load(result.out).probabilities(features)
    head = load_calibrated_head(result.out / "model").head
    raw = head(torch.from_numpy(features).float()).softmax(1).detach().numpy()
    before, after = (calibration_error(p.max(1), p.argmax(1) == labels) for p in (raw, found))
    assert np.array_equal(found.argsort(1), raw.argsort(1))
    assert result.metrics["ece"] == pytest.approx(after, abs=2e-3)
    assert after < min(0.05, before)


@pytest.mark.parametrize("settings", [{"method": "plain"}, {"features__pca": 16}])
def test_a_class_that_was_never_seen_is_none_of_these(run, settings):
    result = run(**settings)
    known, strange = none_of(result, [*range(CLASSES)] * 20), none_of(result, [STRANGER] * 120)
    assert roc_auc_score([0] * 120 + [1] * 120, [*known, *strange]) > 0.95
    assert np.median(known) < 0.1 < 0.5 < np.median(strange)


def test_the_outliers_of_a_run_teach_it(run):
    result = run(junk=90)
    assert result.metrics["calibration"]["outliers"] == result.metrics["issues"]["outlier"] > 80
    assert load_calibrated_head(result.out / "model").calibration.weight[2] > 0
    assert none_of(result, [JUNK] * 50).min() > 0.8


@pytest.mark.parametrize("named", [1, CLASSES - 1])
def test_a_catch_alls_images_are_none_of_these_and_keep_its_label(run, named):
    labels = np.where(np.arange(600) % CLASSES < named, np.arange(600) % CLASSES, 9)
    result = run(labels=labels, other="9", test=None, method="plain")
    table = weakshot.load(result.out).predict(rows(np.array([0, 5]), 0.7, 3)).to_pydict()
    assert table["label"] == ["0", "9"]
    assert table["none_of_these"][0] < 0.2 < 0.5 < table["none_of_these"][1]


def test_the_label_says_none_of_these_only_if_asked(run, command, rows_of, tmp_path):
    result, features = run(), rows(np.array([0, STRANGER]), 0.7, 3)
    model = weakshot.load(result.out)
    assert set(model.predict(features)["label"].to_pylist()) <= set(model.classes)
    table = model.predict(features, threshold=1, none_above=0.5).to_pydict()
    assert table["label"] == ["unknown", "none of these"]
    np.savez(tmp_path / "new.npz", features=features)
    command(
        "predict",
        result.out,
        tmp_path / "new.npz",
        "--out",
        out := tmp_path / "p.csv",
        "--none-above",
        0.5,
    )
    assert [row["label"] for row in rows_of(out)] == ["0", "none of these"]
    written = [float(row["none_of_these"]) for row in rows_of(out)]
    assert written == pytest.approx(table["none_of_these"], abs=1e-3)
    with pytest.raises(weakshot.UsageError, match="none_above"):
        model.predict(features, none_above=2)


def test_the_test_set_never_reaches_the_calibration(run, tmp_path):
    first = load_tensors(run(junk=90).out / "model" / WEIGHTS)
    again = run(junk=90, test_seed=7, store=tmp_path / "new")
    torch.testing.assert_close(load_tensors(again.out / "model" / WEIGHTS), first, rtol=0, atol=0)


def test_a_large_set_is_sampled_evenly_with_exemplars_of_every_class(run, monkeypatch):
    monkeypatch.setattr("weakshot.jobs.stages.calibrate.MAX_ROWS", 18)
    monkeypatch.setattr("weakshot.jobs.stages.calibrate.MAX_OUTLIERS", 5)
    result = run(junk=90)
    owners = load_calibrated_head(result.out / "model").calibration.owners
    assert (owners + 1).bincount().tolist() == [5, *[4] * CLASSES]
    assert result.metrics["calibration"]["images"] == 18 + 5


def test_fine_tuning_embeds_only_the_sample_again(run_task, tmp_path, monkeypatch):
    monkeypatch.setattr("weakshot.jobs.stages.calibrate.MAX_ROWS", 20)
    metrics = run_task(tmp_path, base=None, finetune=True, epochs=1).metrics
    embedded = metrics["stages"]["embed web (calibration)"]["images"]
    assert embedded == 20 + metrics["calibration"]["outliers"] < 96
    assert metrics["calibration"]["temperature"] >= 1
