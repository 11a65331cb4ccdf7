import csv
import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import weakshot
from weakshot.core.errors import UsageError
from weakshot.distributed.workers.base import IN_PROCESS
from weakshot.jobs.config.loading import load_config
from weakshot.jobs.output.display import Display
from weakshot.jobs.run.plan import plan_run
from weakshot.jobs.run.run import open_run
from weakshot.jobs.tune.measures import beats, combine, measure
from weakshot.jobs.tune.space import read_space
from weakshot.jobs.tune.trial import Trial, shapes_the_data
from weakshot.jobs.tune.validation import folds_of, read_classes

QUIET = Display(quiet=True)


@pytest.fixture
def sets(tmp_path):
    """Features of 5 web classes, with a third of the labels wrong, and of 9 base classes."""
    rng, paths = np.random.default_rng(0), {}
    centres = rng.normal(size=(14, 16))
    for role, count, wrong in (
        ("web", 400, 0.3),
        ("clean", 15, 0),
        ("val", 100, 0),
        ("base", 180, 0),
    ):
        labels = 5 + np.arange(count) % 9 if role == "base" else np.arange(count) % 5
        shown = np.where(rng.random(count) < wrong, rng.integers(14, size=count), labels)
        paths[role] = tmp_path / f"{role}.npz"
        np.savez(paths[role], features=centres[shown] + rng.normal(size=(count, 16)), labels=labels)
    return paths


def space_of(*varied, file=None):
    return read_space(file, varied).fitted(load_config())


def test_a_space_reads_the_same_from_a_file_and_from_arguments(tmp_path):
    text = "\ufefftrain:\r\n  lr: 1e-4 .. 1e-2 LOG\r\nepochs: 1..3\r\n"
    text += "method: [gcn, mlp]\r\nseed: 7\r\n"
    (tmp_path / "space.yaml").write_text(text, newline="")
    config, space = space_of(file=str(tmp_path / "space.yaml"))
    typed = ("train.lr=1e-4..1e-2 log", "epochs=1..3", "method=gcn, mlp", "seed=7")
    assert (config, space) == space_of(*typed)
    points = space.random(300, 0)
    assert (config.seed, points[:20]) == (7, space.random(20, 0))
    assert {repr(point["epochs"]) for point in points} == {"1", "2", "3"}
    assert np.median([point["train.lr"] for point in points]) == pytest.approx(1e-3, rel=0.3)


def test_both_papers_spaces_hold_valid_points():
    from weakshot.jobs.config.loading import with_settings

    for name in ("simtrans", "simnoipro"):
        config, space = space_of(file=name)
        assert {with_settings(config, point).method for point in space.random(30, 0)} == {name}
    assert len(space.grid()) == 19 * 19


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "Say what to search"),
        (["--vary=train.lr=0.1,0.2", "--test={val}"], "never uses --test. Give --val"),
        (["--vary=train.lr=0.1,0.2", "--validate=shots"], "needs --clean"),
        (["--vary=train.lr=0.1,-1", "--val={val}"], "train.lr must be at least 0"),
        (["--vary=train.lr=1..0.1", "--val={val}"], "must rise"),
        (["--vary=train.lr=0..1 log", "--val={val}"], "from above 0"),
        (["--vary=train.lr=0..1", "--val={val}", "--search=grid"], "needs a list"),
        (["--vary=train.rl=1,2"], "Did you mean"),
        (["--vary=test=a,b"], "cannot be searched"),
        (["--vary=simnoipro.beta=1,2", "--val={val}"], "Add --method simnoipro"),
        (["--vary=epochs=1,2", "--val={val}", "--trial-workers=2"], "as many --workers"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(command, sets, tmp_path, options, message):
    typed = [option.format(**sets) for option in options]
    status, _, said = command("tune", "--web", sets["web"], "--out", tmp_path / "out", *typed)
    assert (status, message in said, (tmp_path / "out").exists()) == (2, True, False), said


def test_a_search_leaves_the_users_own_files(command, sets, tmp_path):
    (tmp_path / "best.yaml").write_text("mine")
    options = ["--web", sets["web"], "--val", sets["val"], "--vary=epochs=1,2", "--out", tmp_path]
    status, _, said = command("tune", *options)
    assert (status, "would overwrite its best.yaml" in said) == (2, True), said
    assert (tmp_path / "best.yaml").read_text() == "mine"


def folds(way, classes=None, **settings):
    plan = plan_run(load_config(None, None, settings), QUIET)
    with open_run(plan, QUIET) as (context, splits, config):
        return splits, folds_of(context, splits, config, plan, way, classes)[0]


def ids(*sets):
    return [key for samples in sets for key in samples.column("id").tolist()]


def test_each_shot_is_held_out_once(sets, tmp_path):
    splits, parts = folds("shots", web=sets["web"], clean=sets["clean"], out=tmp_path / "out")
    everyone = sorted(ids(splits["clean"]))
    held = ids(*(part["val"] for part in parts))
    assert sorted(key for key in held if key in everyone) == everyone
    assert 50 < len(held) == len({*held})
    for part in parts:
        assert sorted({*ids(part["val"], part["clean"])} - {*part.withheld}) == everyone
        assert len(part["val"].classes) == 5
        assert {*part.withheld} < {*ids(splits["web"])}


def test_only_a_gap_beyond_the_noise_wins():
    rng, blocks, verified = np.random.default_rng(0), np.arange(900) % 128, np.arange(900) < 100
    labels = rng.integers(10, size=900)

    def tried(skill, scale=1):
        logits = torch.tensor(rng.normal(size=(900, 10)) + skill * np.eye(10)[labels])
        return measure("likelihood", blocks, verified, scale * logits, labels)

    holder = tried(2)
    assert not any(beats(tried(2, scale), holder, 20) for scale in np.geomspace(0.1, 10, 20))
    assert beats(better := tried(3), holder, 20)
    assert not beats(better | {"verified": holder["verified"] - 1}, holder, 20)
    for skill, times, wins in ((1, 1 / 3, False), (3, 3, True)):  # On fewer or more images.
        resized = {name: np.multiply(value, times) for name, value in tried(skill).items()}
        assert beats(resized, holder, 20) == wins
    sure = measure("top1", blocks, verified, torch.eye(10)[labels * verified], labels)
    assert combine("top1", [sure, sure])[0] == 100


def test_the_defaults_stand_unless_beaten_and_replace_a_bad_start(command, sets, tmp_path):
    with np.load(sets["web"]) as web:  # Half of each class is filed under the next.
        np.savez(
            sets["web"].with_name("flips"),
            features=web["features"],
            labels=(web["labels"] + np.arange(400) % 2) % 5,
        )
    sets["web"] = sets["web"].with_name("flips.npz")

    def search(*options):
        given = [f"--{role}={sets[role]}" for role in ("web", "clean")] + ["--method=simnoipro"]
        given += ["--vary=simnoipro.alpha=0.3,0.5", "--vary=simnoipro.beta=0.3,0.5", "--epochs=3"]
        status, printed, said = command("tune", *given, "--out", tmp_path / "out", *options)
        assert status == 0, said
        return printed, load_config(tmp_path / "out/best.yaml").simnoipro.alpha

    printed, alpha = search()
    assert ("does not clearly beat the defaults" in printed, alpha) == (True, 0.4)
    assert len([*tmp_path.glob("out/store/sweep/*")]) == 3
    printed, alpha = search("--set=simnoipro.alpha=0", "--set=simnoipro.beta=0")
    assert ("The defaults beat the given settings" in printed, alpha) == (True, 0.4)
    assert {row["trial"] for row in rows_of(tmp_path / "out")} == {*"1234", "given", "defaults"}


def test_a_point_that_diverges_fails_alone_among_those_that_train_together(
    command, sets, tmp_path, rows_of
):
    given = [f"--{role}={sets[role]}" for role in ("web", "clean")] + ["--method=simnoipro"]
    given += ["--vary=simnoipro.alpha=0.3,1e39", "--search=grid", "--epochs=1"]
    assert command("tune", *given, "--out", tmp_path / "out")[0] == 0
    states = [row["state"] for row in rows_of(tmp_path / "out/trials.csv")]
    assert states == ["finished", "finished", "failed"]


@pytest.mark.parametrize(("floor", "steps"), [(1, [1, 4, 16]), (3, [3, 4, 16]), (9, [16])])
def test_the_rungs_of_one_epoch_differ_in_their_steps_down_to_a_floor(
    floor, steps, task, small, tmp_path, monkeypatch
):
    monkeypatch.setattr("weakshot.jobs.stages.training.MIN_RUNG_STEPS", floor)
    settings = small | {"web": task / "web", "val": task / "test", "method": "plain", "epochs": 1}
    settings |= {"finetune": True, "train.batch_size": 6, "store": tmp_path / "store"}
    trial = Trial(load_config(None, None, settings), "likelihood", None, "val")
    for budget in (1, 4, 16):
        trial({}, budget, IN_PROCESS)
    stages = [
        json.loads(file.read_text()) for file in tmp_path.glob("store/classifier/*/done.json")
    ]
    assert sorted(stage["curves"][-1][0] for stage in stages) == steps
    assert not (tmp_path / "store/scores").exists()


@pytest.mark.parametrize("kind", ["features", "images"])
def test_the_first_base_classes_play_the_novel_ones_with_planted_noise(
    kind, sets, task, small, tmp_path
):
    given = sets if kind == "features" else small | {r: task / r for r in ("web", "base")}
    splits, (fold,) = folds("base", **given | {"val": None, "out": tmp_path / "out"})
    base, web = splits["base"], fold["web"]
    chosen = base.classes[: 5 * 9 // 14 if kind == "features" else 4 * 8 // 12]
    assert fold["val"].classes == web.classes == chosen
    assert fold["base"].classes == base.classes[len(chosen) :]
    assert len(set(used := ids(*fold.sets.values()))) == len(used)
    true = dict(zip(ids(base), base.column("label"), strict=True))
    shown = np.array([true.get(key) for key in ids(web)])
    assert np.mean(shown == None) == pytest.approx(0.2, abs=0.03)  # noqa: E711
    assert 0.25 < np.mean(shown != web.column("label")) < 0.7


def test_web_copies_of_a_validation_class_never_train(sets, tmp_path):
    with np.load(sets["base"]) as base:
        is_extra = base["labels"] >= 12
        np.savez(
            tmp_path / "more.npz",
            features=base["features"][is_extra],
            labels=base["labels"][is_extra],
        )
    web = [sets["web"], tmp_path / "more.npz"]
    _, (fold,) = folds("base", web=web, base=sets["base"], out=tmp_path / "out")
    web, val = fold["web"], fold["val"]
    copied = np.isin(fold.groups_of("web", web), fold.groups_of("val", val))
    assert (copied.sum(), web.classes) == (20, ["10", "12", "13"])
    assert web.among(fold.withheld).tolist() == copied.tolist()


def test_a_space_and_a_config_may_lie_in_a_bucket(s3):
    (s3.bucket / "a.yaml").write_bytes(b"seed: 3")
    assert load_config(str(s3.bucket / "a.yaml")).seed == 3
    assert read_space(str(s3.bucket / "a.yaml"), []).domains == {"seed": ["3"]}


def test_validation_classes_narrow_every_set_and_come_in_the_papers_files(sets, tmp_path):
    (tmp_path / "a.json").write_text(
        json.dumps({"novel_classes_1": [1, 3], "novel_classes_2": [0]})
    )
    np.save(tmp_path / "a.npy", [1, 3])
    (tmp_path / "a.txt").write_text("\ufeff1 \r\n\r\n3")
    assert [read_classes(file) for file in tmp_path.glob("a.*")] == [["1", "3"]] * 3
    _, (fold,) = folds("val", ["1", "3"], **sets, out=tmp_path / "out")
    assert [fold[role].classes for role in ("web", "clean", "val")] == [["1", "3"]] * 3
    with pytest.raises(UsageError, match="'9' names none"):
        folds("val", ["1", "9"], **sets, out=tmp_path / "out")


def test_a_point_that_changes_the_data_makes_its_own_folds(task, small, tmp_path):
    given = {"web": task / "web", "base": task / "base", "store": tmp_path, "method": "simtrans"}
    config = replace(load_config(None, given, small), epochs=20)
    trial = Trial(config, "top1", None, "base")
    assert shapes_the_data(["image_size"])
    assert min(trial({"image_size": size}, 16, IN_PROCESS)[0] for size in (24, 32)) > 60
    assert len([*tmp_path.glob("backbone/*")]) == 2


def rows_of(out):
    with (out / "trials.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture
def tune(command, sets, tmp_path):
    def tune(*options):
        given = [f"--{role}={sets[role]}" for role in ("web", "clean")]
        status, _, said = command("tune", *given, "--out", tmp_path / "out", *options)
        assert status == 0, said
        return tmp_path / "out"

    return tune


@pytest.mark.ray
def test_a_grid_shares_its_stages_survives_a_failed_trial_and_gives_a_config(tune, sets):
    varied = ["--vary=simnoipro.alpha=0.1,1", "--vary=train.lr=0,0.01,1e39", "--search=grid"]
    given = [f"--val={sets['val']}", f"--test={sets['base']}", "--method=simnoipro", "--epochs=5"]
    out = tune(*varied, *given, "--workers=2")
    rows = rows_of(out)
    assert [row["state"] for row in rows] == ["finished"] * 5 + ["failed"] * 2
    assert "diverged" in rows[-1]["error"]
    assert [len([*out.glob(f"store/{kind}/*")]) for kind in ("neighbours", "scores")] == [1, 3]
    assert len(ElementTree.parse(out / "trials.svg").findall(".//{*}circle")) == 3 * 4
    best = weakshot.run(config=out / "best.yaml", settings={"test": None}, quiet=True).metrics
    kept = (rows[0], *(row for row in rows if row["trial"] == "defaults"))
    assert round(best["val"]["top1"], 3) in [float(row["top1"]) for row in kept]
    assert best["stages"]["train classifier"]["reused"]


@pytest.mark.ray
def test_a_trial_with_two_workers_does_not_starve_them(tune):
    options = ["--vary=relevance.constant=0.1,0.5", "--method=beta-weighting", "--epochs=1"]
    out = tune(*options, "--workers=2", "--trial-workers=2", "--trials=1")
    assert [row["state"] for row in rows_of(out)] == ["finished"] * 2


@pytest.mark.ray
@pytest.mark.parametrize(
    ("count", "rungs"), [(20, [20, 5, 3]), (80, [80, 20, 5]), (6, [6, 3]), (3, [3])]
)
def test_a_list_of_points_is_halved_rung_by_rung(count, rungs):
    """The points get worse, and the best of them fails."""
    from weakshot.distributed.workers.tune import Report, halve

    tried, heard = [], []

    def run(points, budgets, listen):
        tried.append(len(points))
        for point in points[::-1] * 2:  # Tune may tell a result twice.
            listen(Report(point, *budgets, -point["n"], 1, "diverged" * (point["n"] == 0), {}))

    halve(run, [{"n": n} for n in range(count)], heard.append)
    finished = {(r.point["n"], r.seconds) for r in heard if r.budget == 16 and not r.error}
    assert tried == rungs
    assert finished == {(n, len(rungs)) for n in range(1, min(count, rungs[-1] + 1))}


@pytest.mark.ray
def test_a_grid_stops_all_but_its_best_trials(tune, sets):
    rates = "--vary=train.lr=0.001,0.01,0.1,100,1000"
    options = ["--method=similarity", "--search=grid", "--asha", f"--val={sets['val']}"]
    states = {row["train.lr"]: row["state"] for row in rows_of(tune(rates, *options))}
    finished = dict.fromkeys(("0.002", "0.001", "0.01", "0.1"), "finished")  # With the default.
    assert states == finished | {"100.0": "stopped", "1000.0": "failed"}


@pytest.mark.ray
def test_optuna_with_asha_stops_weak_trials_and_a_longer_search_resumes(tune, sets):
    options = ["--vary=train.batch_size=16..256 log", "--vary=train.lr=0.001..30 log"]
    options += [
        "--method=similarity",
        "--search=optuna",
        "--asha",
        "--epochs=9",
        f"--val={sets['val']}",
    ]
    out = tune(*options, "--trials=8")
    first, made = rows_of(out), {f: f.stat().st_mtime_ns for f in out.glob("store/*/*/done.json")}
    assert {row["state"] for row in first} == {"finished", "stopped"}
    second = rows_of(tune(*options, "--trials=10"))
    before, after = (
        {(r["trial"], r["train.lr"], r["top1"]) for r in trials} for trials in (first, second)
    )
    assert (before < after, len(after)) == (True, 11)
    assert made == {file: file.stat().st_mtime_ns for file in made}
