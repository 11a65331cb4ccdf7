import csv
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import weakshot
from weakshot.core.scoring.relevance.scorers import SCORERS

CENTRES = np.random.default_rng(0).normal(size=(40, 24))


def rows(labels, relevant=1.0, seed=0):
    rng, labels = np.random.default_rng(seed), np.asarray(labels)
    right = rng.random(len(labels)) < relevant
    shown = np.where(right, labels, rng.integers(10, 40, len(labels)))
    return (
        (CENTRES[shown] + 0.6 * rng.normal(size=(len(labels), 24))).astype(np.float32),
        labels,
        right,
    )


WEB, LABELS, RIGHT = rows(np.arange(360) % 3, relevant=0.35)
CLEAN, TEST = rows(np.arange(9) % 3, seed=1)[:2], rows(np.arange(60) % 3, seed=2)[:2]


@pytest.fixture
def run(tmp_path):
    def run(web=(WEB, LABELS), clean=CLEAN, test=TEST, **settings):
        given = {name.replace("__", "."): value for name, value in settings.items()}
        for role, (features, labels) in {"web": web, "clean": clean, "test": test}.items():
            np.savez(tmp_path / f"{role}.npz", features=features, labels=labels)
            given.setdefault(role, tmp_path / f"{role}.npz")
        defaults = {"workers": 1, "relevance.neighbours": 15, "epochs": 5, "method": "simnoipro"}
        defaults["report.baselines"] = False
        return weakshot.run(out=tmp_path / "run", settings=defaults | given, quiet=True)

    return run


def scores_of(run):
    table = pq.read_table(run.out / "scores.parquet")
    return table.take(np.argsort([int(row) for row in table["source"].to_pylist()]))


def redone(run):
    return {title for title, stage in run.metrics["stages"].items() if not stage["reused"]}


@pytest.mark.parametrize("method", SCORERS)
def test_each_method_scores_and_classifies_features(run, method):
    result = run(method=method)
    scores = scores_of(result)
    score, weight = scores["score"].to_numpy(), scores["weight"].to_numpy()
    assert scores["label"].to_pylist() == list(map(str, LABELS))
    assert 0 <= score.min() <= score.max() <= 1
    assert np.array_equal(weight, 0 * score if method == "clean-prototype" else score)
    assert roc_auc_score(RIGHT, score) >= (0.5 if method == "beta-weighting" else 0.9)
    assert result.metrics["top1"] > 95
    assert not result.metrics["notes"]


def test_the_prototype_classifier_is_eq_3(run):
    result = run(method="gcn", train__classifier="prototype", features__centre=False)
    v, labels = np.concatenate([WEB, CLEAN[0]]), np.concatenate([LABELS, CLEAN[1]])
    r = np.concatenate([scores_of(result)["weight"], np.ones(9)])

    def unit(x):
        return x / np.linalg.norm(x, axis=1, keepdims=True)

    prototypes = unit(np.stack([(r * (labels == c)) @ unit(v) for c in range(3)]))
    wanted = np.exp(
        15 * unit(TEST[0]) @ prototypes.T / result.metrics["calibration"]["temperature"]
    )
    got = weakshot.load(result.out).probabilities(TEST[0])
    assert got == pytest.approx(wanted / wanted.sum(1, keepdims=True), abs=2e-3)


def test_other_shots_and_methods_reuse_the_neighbours(run):
    assert run().metrics["method"] == "simnoipro"
    after = {"score", "train classifier", "calibrate", "evaluate test"}
    assert redone(run(method="gcn", seed=1)) == after
    assert redone(run(clean=rows(np.arange(3), seed=5)[:2])) == after | {
        "read clean",
        "find duplicates",
    }


@pytest.mark.parametrize("collapse", [False, True])
def test_thin_classes_get_defined_results_and_a_note(run, collapse):
    few, unverified = rows([3] * 7 + [7], seed=3), rows([4] * 30, seed=4)
    web = np.concatenate([WEB, few[0], unverified[0], np.tile(WEB[:1], (60, 1))])
    labels = np.concatenate([LABELS, few[1], unverified[1], [5] * 60])
    sets = ((web, labels), rows([0, 1, 2, 3, 5, 6, 7])[:2], rows([3, 4, 6, 7] * 5, seed=8)[:2])
    result = run(*sets, duplicates__collapse=collapse, duplicates__placeholder=50 * collapse)
    score = scores_of(result)["score"].to_numpy()
    assert np.isfinite(score).all()
    assert set(score[labels == 4]) == {0.5}
    assert len(set(score[labels == 5])) == 1
    assert (result.metrics["classes"], result.metrics["top1"]) == (8, 100)
    notes = "\n".join(result.metrics["notes"])
    for expected in (
        "--clean has no image of '4'",
        "--web has no image of '6'",
        "fewer than 15 web images of '3', '5', '7'"
        if collapse
        else "fewer than 15 web images of '3', '7'",
        "occur 50 times or more" if collapse else "All web images of '5' got the same score",
    ):
        assert expected in notes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"web": (np.where(np.arange(360)[:, None] == 77, np.nan, WEB), LABELS)},
            r"web\.npz, row 77 are NaN",
        ),
        (
            {"clean": (CLEAN[0][:, :5], CLEAN[1])},
            r"clean\.npz are 5 wide, but those in .*web\.npz are 24",
        ),
        ({"clean": (CLEAN[0], CLEAN[1] + 10)}, "share no class"),
        ({"finetune": True}, "--finetune needs images"),
        ({"features__pca": 25}, "only 24 wide"),
    ],
)
def test_bad_features_are_refused_by_name(run, change, message):
    with pytest.raises(weakshot.UsageError, match=message):
        run(**change)


def test_a_pca_model_predicts_from_the_original_features(run, command, tmp_path, task):
    result = run(features__pca=8)
    assert (
        command("predict", result.out, tmp_path / "test.npz", "--out", tmp_path / "out.csv")[0] == 0
    )
    with (tmp_path / "out.csv").open() as file:
        predicted = [int(row["label"]) for row in csv.DictReader(file)]
    assert 100 * np.mean(predicted == TEST[1]) == pytest.approx(result.metrics["top1"])
    assert result.metrics["top1"] > 95
    assert (
        "has no backbone"
        in command("predict", result.out, task / "test", "--out", tmp_path / "out.csv")[2]
    )
    with pytest.raises(weakshot.UsageError, match="24 wide, not 8"):
        weakshot.load(result.out).predict(TEST[0][:, :8])


def test_the_score_function_agrees_with_a_run(run):
    table = weakshot.score(
        WEB,
        LABELS,
        clean_features=CLEAN[0],
        clean_labels=CLEAN[1],
        method="gcn",
        settings={"relevance.neighbours": 15},
    )
    assert (
        np.abs(table["score"].to_numpy() - scores_of(run(method="gcn"))["score"].to_numpy()).mean()
        < 0.01
    )


@pytest.mark.parametrize("settings", [{"features__pca": 6}, {"finetune": True, "epochs": 1}])
def test_on_images(run_task, task, tmp_path, write_classes, settings):
    clean = write_classes(tmp_path / "clean", range(4), 2, seed=7)
    result = run_task(tmp_path / "run", base=None, clean=clean, relevance__neighbours=8, **settings)
    scores = pq.read_table(result.out / "scores.parquet").to_pydict()
    assert roc_auc_score(["right" in source for source in scores["source"]], scores["score"]) > 0.9
    labels = (
        weakshot.load(result.out).predict(sorted((task / "test").glob("*/*")))["label"].to_pylist()
    )
    right = np.array(labels) == np.repeat([f"kind{kind}" for kind in range(4)], 5)
    assert 100 * right.mean() == pytest.approx(result.metrics["top1"], abs=5)


def test_an_added_source_embeds_only_its_own_shards(
    finished, run_task, task, tmp_path, write_classes
):
    shutil.copytree(finished.out / "store", tmp_path / "run" / "store")
    more = write_classes(tmp_path / "more", [0, 1], 5, seed=4)
    metrics = run_task(tmp_path / "run", web=[task / "web", more]).metrics
    assert (metrics["web_images"], metrics["stages"]["embed web"]["images"]) == (106, 10)
