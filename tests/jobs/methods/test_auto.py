"""`auto` on made-up features, whose true classes are known."""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import weakshot
from weakshot.core.objectives.metrics import wilson_interval
from weakshot.core.scoring.auto import parts
from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.evidence import look_alikes
from weakshot.distributed.tasks import rows as passes
from weakshot.jobs.config.schema import Config
from weakshot.jobs.methods.auto import AUTO
from weakshot.jobs.run.arrays import score_arrays

CENTRES = np.random.default_rng(0).normal(size=(200, 32))


def draw(true, seed=0, spread=1.0):
    noise = np.random.default_rng(seed).normal(size=(len(true), 32))
    return (CENTRES[true] + spread * noise).astype(np.float32)


def pools(classes, size, flips=0.0, outliers=0.0, seed=0):
    """True and given labels. Flips come from the next class, and outliers from 100 up."""
    rng, given = np.random.default_rng(seed), np.repeat(np.arange(classes), size)
    luck = rng.random(len(given))
    true = np.where(luck < flips, (given + 1) % classes, given)
    return np.where(luck > 1 - outliers, rng.integers(100, 200, len(given)), true), given


def scored(true, given, shots=(), spread=1.0, **options):
    if len(shots):
        options |= {"clean_features": draw(shots, 1, spread), "clean_labels": shots}
    table = weakshot.score(draw(true, 0, spread), given, **options)
    return {name: np.array(values) for name, values in table.to_pydict().items()}


@pytest.fixture
def run(tmp_path):
    def run(settings=None, **sets):
        for role, (features, labels) in sets.items():
            np.savez(tmp_path / f"{role}.npz", features=features, labels=labels)
        given = {role: tmp_path / f"{role}.npz" for role in sets} | {"workers": 1, "epochs": 5}
        return weakshot.run(out=tmp_path / "run", settings=given | (settings or {}), quiet=True)

    return run


@pytest.mark.parametrize("classes", [2, 3, 30])
@pytest.mark.parametrize("shots", ["none", "some", "all"])
def test_flips_are_relabelled_and_outliers_named(classes, shots):
    true, given = pools(classes, 3000 // classes // 2, flips=0.2, outliers=0.15)
    verified = np.repeat(np.arange({"none": 0, "some": 1, "all": classes}[shots]), 3)
    found = scored(true, given, verified)
    wanted = np.select([true == given, true < 100], ["ok", "mislabeled"], "outlier")
    assert roc_auc_score(true == given, found["score"]) > 0.97
    telling = (true < 100) | (classes > 2)  # Two labels cannot tell an outlier from an overlap.
    assert np.mean((found["issue"] == wanted)[telling]) > 0.88
    moved = (found["issue"] == "mislabeled") & (true < 100)
    assert np.mean(found["suggested_label"][moved] == true[moved]) > 0.95
    assert set(found["suggested_label"][found["issue"] == "outlier"]) <= {None}


def test_the_score_is_a_probability_where_classes_overlap(monkeypatch):
    # This noise is random, so none of it is hidden.
    monkeypatch.setattr(look_alikes, "CONSTANTS", replace(CONSTANTS, look_alikes=0))
    true, given = pools(10, 400, flips=0.15, outliers=0.1)
    score = scored(true, given, np.repeat(np.arange(10), 5), spread=2.2)["score"]
    gaps = np.bincount((score * 9.99).astype(int), score - (true == given))
    assert np.abs(gaps).sum() / len(score) < 0.05


def test_the_noise_is_measured_where_three_in_four_images_are_outliers():
    true, given = pools(25, 200, flips=0.05, outliers=0.75)
    score = scored(true, given, spread=2.0)["score"]
    assert score.mean() == pytest.approx(np.mean(true == given), abs=0.1)
    assert roc_auc_score(true == given, score) > 0.85


@pytest.mark.parametrize("spread", [1.0, 2.5])
def test_data_without_noise_is_left_alone(spread):
    true, given = pools(8, 150)
    assert np.mean(scored(true, given, np.repeat(np.arange(8), 5), spread)["issue"] != "ok") < 0.03


@pytest.mark.parametrize(("sizes", "spread"), [((400, 400), 3.5), ((600, 30, 30), 1.5)])
def test_few_classes_that_overlap_or_are_uneven_are_left_alone(sizes, spread):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    assert np.mean(scored(labels, labels, spread=spread)["issue"] != "ok") < 0.03


@pytest.mark.parametrize("size", [1, 3, 12])
def test_a_small_class_is_not_relabelled_away(size):
    true, given = pools(4, 300, flips=0.25)
    features = np.concatenate([draw(true), 0.6 * CENTRES[0] + 0.6 * draw([50] * size, 2)])
    table = weakshot.score(features, [*given, *[50] * size])[-size:].to_pydict()
    assert table["suggested_label"].count(50) >= min(size, 8)
    assert np.median(table["weight"]) >= 0.5


def test_shots_reveal_another_meaning_that_outnumbers_the_right_one(run):
    true, given = pools(6, 200, outliers=0.3)
    true[(given == 2) & (np.arange(1200) % 4 > 0)] = 77
    shots = np.repeat(np.arange(6), 8)
    result = run(
        web=(draw(true), given), clean=(draw(shots, 1), shots), settings={"report.estimate": False}
    )
    figures = result.metrics["per_class"]
    assert [name for name, figure in figures.items() if figure["other_meaning"]] == ["2"]
    assert (
        "Another meaning of the name seems to dominate the web images of '2'"
        in result.metrics["notes"][0]
    )
    noise = np.array([figure["noise"] for figure in figures.values()])
    wanted = np.bincount(given, true != given) / 2
    assert (noise.argmax(), noise[2]) == (2, pytest.approx(wanted[2], abs=5))


def test_a_catch_all_need_not_look_alike():
    true, given = pools(5, 150, outliers=0.15)
    true[given == 4] = np.r_[np.arange(135) % 100 + 100, [0] * 15]
    found = scored(true, given, other=4)
    assert np.mean(found["issue"][(given == 4) & (true >= 100)] == "ok") > 0.9
    assert np.mean(found["suggested_label"][(given == 4) & (true == 0)] == 0) > 0.8
    assert np.mean(found["suggested_label"][(given < 4) & (true >= 100)] == 4) > 0.8
    with pytest.raises(weakshot.UsageError, match="--other: 'rest' names none of the classes"):
        scored(true, given, other="rest")


def test_copies_of_clean_images_are_settled_by_them():
    true, given = pools(3, 40)
    features = draw(true)
    features[5], features[1] = features[6], draw([2], 3)[0]
    table = weakshot.score(features, given, clean_features=features[:2], clean_labels=[0, 2])
    assert table["score"].to_pylist()[:2] == [1, 0]
    assert table["suggested_label"].to_pylist()[:2] == [0, 2]
    assert sorted(table["issue"].to_pylist()[5:7]) == ["duplicate", "ok"]


@pytest.mark.parametrize(
    "features", [np.eye(2), np.ones((9, 3)), np.eye(4, 500), np.arange(7.0)[:, None]]
)
def test_degenerate_sets_get_scores(features):
    labels = np.arange(len(features)) % 2
    shots = {"clean_features": features[:1] + 1, "clean_labels": [0]}
    for options in ({}, shots, {"base_features": features * 2, "base_labels": labels + 5}):
        table = weakshot.score(features, labels, **options).to_pydict()
        assert all(0 <= value <= 1 for value in table["score"] + table["weight"])
        assert set(table["suggested_label"]) >= {0, 1}


def test_chunks_do_not_change_the_scores(monkeypatch):
    arguments = (*pools(5, 100, flips=0.2, outliers=0.2), np.arange(10) % 5)
    whole = scored(*arguments)["score"]
    monkeypatch.setitem(passes.CHUNK_ROWS, "cpu", 37)
    assert scored(*arguments)["score"] == pytest.approx(whole, abs=0.01)


def test_training_relabels_and_stands_beside_its_baselines(run):
    true, given = pools(4, 120, flips=0.4)
    shots, test = np.arange(4), np.repeat(np.arange(4), [50, 50, 50, 10])
    sets = {"web": (draw(true), given), "clean": (draw(shots, 1, 2.5), shots)}
    result = run(**sets, test=(draw(test, 2), test))
    metrics, scores = result.metrics, pq.read_table(result.out / "scores.parquet").to_pydict()
    moved = np.array(scores["issue"]) == "mislabeled"
    assert (metrics["method"], metrics["issues"]["mislabeled"]) == ("auto", moved.sum())
    assert np.median(np.array(scores["weight"])[moved]) > 0.8
    assert metrics["top1"] > max(
        97, metrics["baselines"]["plain"], metrics["baselines"]["clean_only"]
    )
    assert [next(iter(figures["confused_with"])) for figures in metrics["per_class"].values()] == [
        *"1230"
    ]
    plain = run({"method": "plain"}, **sets, test=(draw(test, 2), test)).metrics
    assert plain["top1"] == pytest.approx(metrics["baselines"]["plain"])
    assert plain["balanced_top1"] == pytest.approx(
        np.mean([figures["top1"] for figures in plain["per_class"].values()])
    )


@pytest.mark.parametrize("method", ["auto", "gcn"])
def test_held_out_shots_estimate_the_accuracy(run, method):
    true, given = pools(10, 40, outliers=0.2)
    shots, test = np.arange(100) % 10, np.arange(1000) % 10
    sets = {"web": (draw(true, 0, 2.6), given), "clean": (draw(shots, 1, 2.6), shots)}
    result = run({"method": method, "report.baselines": False}, **sets)
    answers = weakshot.load(result.out).predict(draw(test, 2, 2.6))["label"].to_numpy()
    estimate = result.metrics["estimate"]
    assert estimate["low"] < 100 * np.mean(answers == test.astype(str)) < estimate["high"] < 90


def test_an_estimate_learns_nothing_from_a_shots_own_copies(run):
    features, labels = np.random.default_rng(0).normal(size=(60, 300)), np.arange(60) % 4
    metrics = run(web=(features, labels), clean=(features[:40], labels[:40])).metrics
    assert max(metrics["estimate"]["top1"], metrics["baselines"]["plain"]) < 45
    assert wilson_interval(8, 10) == pytest.approx((49.0, 94.3), abs=0.05)


@pytest.mark.parametrize("kind", ["base", "probe", "other-meanings", "look-alikes"])
def test_each_kind_of_evidence_counts_and_can_be_left_out(kind):
    true, given = pools(4, 60, flips=0.2, outliers=0.2)
    shots, base = np.arange(12) % 4, 20 + np.arange(60) % 6
    arrays = {"web": (draw(true), given), "clean": (draw(shots), shots), "base": (draw(base), base)}
    whole, without = (
        score_arrays(Config(), arrays, replace(AUTO, score=partial(AUTO.score, without=names)))
        for names in ((), [kind])
    )
    assert whole["score"] != without["score"]
    assert roc_auc_score(true == given, without["score"].to_numpy()) > 0.9


def test_the_accuracy_is_estimated_on_projected_features(tmp_path):
    true, given = pools(3, 40, flips=0.1)
    shots = np.arange(12) % 3
    np.savez(tmp_path / "web.npz", features=draw(true), labels=given)
    np.savez(tmp_path / "clean.npz", features=draw(shots, 1), labels=shots)
    sets = {role: tmp_path / f"{role}.npz" for role in ("web", "clean")}
    run = weakshot.run(out=tmp_path / "run", settings=sets | {"features.pca": 8}, quiet=True)
    assert run.metrics["estimate"]["top1"] > 90


def test_heavy_one_way_flips_are_unmixed():
    true, given = pools(6, 300, flips=0.4)
    found = scored(true, given, spread=2.0)
    assert np.mean(found["train_label"] == true) > 0.85


def test_mislabeled_shots_are_named_and_not_believed(run):
    true, given = pools(6, 80, flips=0.2, outliers=0.2)
    shots = np.arange(30) % 6
    filed = np.where(np.arange(30) < 6, (shots + 2) % 6, shots)
    settings = {"report.estimate": False}
    result = run(settings, web=(draw(true), given), clean=(draw(shots, 1), filed))
    doubts = {int(s["source"]): int(s["suggested_label"]) for s in result.metrics["doubtful_shots"]}
    assert doubts == {row: row for row in range(6)}
    assert "6 --clean images look like another class" in result.metrics["notes"][0]
    found = result.metrics["issues"]
    assert found["mislabeled"] + found["outlier"] == pytest.approx((true != given).sum(), rel=0.1)


def test_a_junk_folder_and_two_folders_of_one_class_are_named(run):
    true, given = pools(6, 60)
    true[given == 5], true[given == 4] = np.arange(100, 160), 3
    # As wide as real features. In 32 dimensions, some of any 60 random images are alike.
    rng = np.random.default_rng(0)
    features = rng.normal(size=(160, 384))[true] + rng.normal(size=(len(true), 384))
    result = run(web=(features.astype(np.float32), given))
    assert (result.metrics["junk_classes"], result.metrics["twin_classes"]) == (["5"], [["3", "4"]])
    scores = pq.read_table(result.out / "scores.parquet").to_pylist()
    assert "ok" not in {row["issue"] for row in scores if row["label"] == "5"}
    assert all(any(text in note for note in result.metrics["notes"]) for text in ("'5'", "3 / 4"))


def test_junk_from_elsewhere_is_named_though_it_shares_a_style(run):
    rng, given = np.random.default_rng(0), np.repeat(np.arange(6), 60)
    subjects = rng.normal(size=(70, 384))[np.where(given == 5, np.arange(360) - 290, given)]
    styles = rng.normal(size=(2, 384)) * [[1.5], [0.8]]
    features = subjects + styles[(given == 5) * 1] + 0.7 * rng.normal(size=(360, 384))
    assert run(web=(features.astype(np.float32), given)).metrics["junk_classes"] == ["5"]


def test_crops_of_one_outlier_count_once():
    true, given = pools(6, 40, outliers=0.15)
    crops = draw([99], 8) + 0.1 * np.random.default_rng(5).normal(size=(20, 32))
    table = weakshot.score(np.concatenate([draw(true), crops]), [*given, *[0] * 20])[
        -20:
    ].to_pydict()
    assert set(table["issue"]) <= {"outlier", "mislabeled"}
    assert sum(table["weight"]) <= 1


def test_tight_right_images_among_scattered_outliers_are_no_burst():
    true, given = pools(6, 60, outliers=0.6)
    spread = np.where(true == given, 0.2, 1)[:, None]
    table = weakshot.score(draw(true, 0, spread), given).to_pydict()
    assert np.mean(np.array(table["weight"])[true == given] > 0.5) > 0.95


def test_a_set_in_parts_is_judged_as_well_as_whole(monkeypatch, device):
    true, given = pools(8, 700, flips=0.2, outliers=0.15)
    kept = (given > 0) | (np.arange(len(given)) < 60)  # This class is in every part.
    true, given, shots = true[kept], given[kept], np.repeat(np.arange(8), 3)
    whole = scored(true, given, shots, spread=1.6)
    small = replace(CONSTANTS, part_rows=1300, min_part_rows_per_class=100)
    monkeypatch.setattr(parts, "CONSTANTS", small)
    cut = scored(true, given, shots, spread=1.6)
    aurocs = [roc_auc_score(true == given, found["score"]) for found in (cut, whole)]
    assert aurocs[0] == pytest.approx(aurocs[1], abs=0.004)
    assert 0.94 < np.mean(cut["issue"] == whole["issue"]) < 1
    assert np.mean((cut["issue"] == whole["issue"])[:60]) > 0.9
