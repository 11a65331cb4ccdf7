"""The app's work, without a browser."""

import shutil
import time

import numpy as np
import pyarrow.parquet as pq
import pytest

import weakshot
from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.locations import locate
from weakshot.jobs.output.targets import exclusively
from weakshot.jobs.review import verdicts
from weakshot.jobs.review.search import Query
from weakshot.jobs.review.session import NewMark, Session


def found(session, **query):
    visit = str(time.monotonic_ns())
    pages = range(session.page(Query(**query), visit)["pages"])
    return [card for page in pages for card in session.page(Query(**query), visit, page)["images"]]


def mark(session, name, verdict, new_label=None, tab="a"):
    cards = found(session, name=name)
    return session.mark(
        tab, [NewMark(int(c["id"]), c["stored"], verdict, new_label) for c in cards]
    )


def scores_of(out):
    return {row["source"]: row for row in pq.read_table(out / "scores.parquet").to_pylist()}


def train(out):
    return weakshot.run(config=out / "config.yaml", quiet=True)


@pytest.fixture
def saved(out, rows_of):
    return lambda: {r["source"] or r["label"]: r["verdict"] for r in rows_of(out / "verdicts.csv")}


def test_every_image_is_reached_with_the_runs_own_results(out):
    session, scores = Session(out), scores_of(out)
    cards = found(session)
    assert sum(card["copies"] for card in cards) == len(scores) == 160
    assert [card["score"] for card in cards] == sorted(scores[c["source"]]["score"] for c in cards)
    assert all(card["issue"] == scores[card["source"]]["issue"] for card in cards)
    for name in ("kind2/right8", "KIND2/right9"):
        assert [card["copies"] for card in found(session, name=name)] == [2]
    counts = session.summary()["counts"]
    assert counts == {show: len(found(session, show=show)) for show in counts}
    groups = session.groups("kind1")
    members = [c["id"] for g in groups for c in found(session, label="kind1", group=g["group"])]
    assert sorted(members) == sorted(card["id"] for card in found(session, label="kind1"))
    (flip,) = found(session, name="flip")
    alike = found(session, like=int(flip["id"]))[1:20]
    assert {card["suggested"] or card["label"] for card in alike} == {"kind1"}
    own, suggested = session.details(int(flip["id"]))["classes"]
    assert (suggested["label"], len(suggested["verified"]), len(own["best"])) == ("kind1", 2, 6)


def test_a_page_keeps_its_order_while_it_is_marked(out):
    session = Session(out)
    before = session.page(Query(show="flagged"), "visit")["images"]
    mark(session, before[0]["source"], "right")
    session.summary()
    after = session.page(Query(show="flagged"), "visit")["images"]
    assert ([c["id"] for c in after], after[0]["verdict"]) == ([c["id"] for c in before], "right")


def test_any_actions_are_undone_in_turn_across_restarts(out, saved):
    rng, states = np.random.default_rng(0), [{}]
    while len(states) < 12:
        session = Session(out)
        kind = rng.choice(["right", "wrong", "relabel", "none", "group", "class"])
        if kind == "group":
            group = rng.choice(session.groups("kind1"))
            session.mark_group("a", "kind1", group["group"], group["count"], "wrong")
        elif kind == "class":
            session.mark_class(
                "a",
                "kind3",
                rng.choice([None, "", "kind1"]),
                session.run.verdicts.now.class_verdict("kind3"),
            )
        else:
            name = rng.choice(["kind1/wrong", "wrong1", "kind1/right1"])
            mark(session, name, str(kind), "kind2" if kind == "relabel" else None)
        states.append(saved())
    for state in states[-2::-1]:
        Session(out).undo("a")
        assert saved() == state
    assert Session(out).undo("a") is None


def test_two_apps_keep_each_others_work(out, saved):
    one, two = Session(out), Session(out)
    mark(one, "kind1/wrong0", "wrong")
    with pytest.raises(UsageError, match="another verdict"):
        mark(two, "kind1/wrong0", "right", tab="b")
    mark(two, "kind1/wrong0", "right", tab="b")
    mark(two, "kind1/wrong1", "wrong", tab="b")
    assert one.undo("a")["ids"] == []
    for group in one.groups("kind1"):
        one.mark_group("a", "kind1", group["group"], group["count"], "relabel", "kind2")
    assert (saved()["kind1/wrong0.jpg"], saved()["kind1/wrong1.jpg"]) == ("right", "wrong")
    assert len(saved()) == 39


def test_undo_takes_back_only_what_was_meant(out, saved):
    session = Session(out)
    mark(session, "kind1/wrong0", "wrong")
    mark(session, "kind1/wrong1", "none")  # It changes nothing, but is the last action.
    stale = session.history()[0]["entry"]
    session.undo("a")
    mark(session, "kind1/wrong2", "wrong")
    assert session.undo("b", stale) is None
    mark(session, "kind1/wrong2", "wrong", tab="b")
    session.undo("a")
    assert saved() == {"kind1/wrong0.jpg": "wrong", "kind1/wrong2.jpg": "wrong"}


def test_a_verdict_is_on_the_class_that_was_shown(out):
    session = Session(out)
    session.mark_class("a", "kind3", "kind2")
    assert mark(session, "kind3/right20", "right")[0]["verdict"] == "right"
    with pytest.raises(UsageError, match="just been changed"):
        session.mark_class("b", "kind3", "")
    session.mark_class("a", "kind3", "", shown="kind2")
    assert found(session, name="kind3/right20")[0]["newLabel"] == "kind2"
    with pytest.raises(UsageError, match="is dropped"):
        mark(session, "kind3/right21", "right")


def test_an_older_report_overrules_no_verdict_that_it_only_passes_on(out, saved, tmp_path):
    mark(Session(out), "kind1/wrong0", "right")
    rows = [f"kind1/wrong{n}.jpg,wrong,{was}" for n, was in enumerate(("wrong", "right", ""))]
    (tmp_path / "review.csv").write_text("\n".join(["source,verdict,earlier", *rows]))
    weakshot.run(config=out / "config.yaml", reviewed=tmp_path / "review.csv", quiet=True)
    assert [*saved().values()] == ["right", "wrong", "wrong"]


def test_a_verdict_that_cannot_be_saved_does_not_show(out, monkeypatch):
    session = Session(out)
    mark(session, "kind1/wrong1", "wrong")
    with exclusively(out), pytest.raises(UsageError, match="Nothing was saved"):
        mark(session, "kind1/wrong0", "wrong")
    with pytest.raises(UsageError, match="no class 'owl'"):
        mark(session, "kind1/wrong0", "relabel", "owl")
    with monkeypatch.context() as patch:
        patch.setattr(verdicts, "VERDICTS", "metrics.json/verdicts.csv")
        with pytest.raises(OSError, match="metrics"):
            mark(session, "kind1/wrong0", "wrong")
    session.status()
    assert session.summary()["counts"]["reviewed"] == len(session.history()) == 1


def test_rows_and_columns_of_the_users_are_never_lost(out, saved):
    header = "source,label,verdict,new_label,input,thumbnail"
    (out / "verdicts.csv").write_text(f"{header}\ngone.jpg,kind1,wrong\n,owl,drop\n")
    session = Session(out)
    mark(session, "kind1/wrong0", "wrong")
    assert saved() == {"gone.jpg": "wrong", "owl": "drop", "kind1/wrong0.jpg": "wrong"}
    (out / "verdicts.csv").write_text(text := f"{header},note\ngone.jpg,kind1,wrong,,,,blurry\n")
    with pytest.raises(UsageError, match="column of your own"):
        mark(session, "kind1/wrong1", "wrong")
    assert (out / "verdicts.csv").read_text() == text


def test_a_run_applies_verdicts_on_images_copies_and_classes(out, odd, run_task, tmp_path):
    session = Session(out)
    mark(session, "kind2/right9", "wrong")
    mark(session, "flip", "relabel", "kind3")
    session.mark_class("a", odd, "")
    session.mark_class("a", "kind3", "kind1")
    for label, into, message in (
        ("kind1", "kind3", "back to itself"),
        ("kind1", "", "two classes"),
    ):
        with pytest.raises(UsageError, match=message):
            session.mark_class("a", label, into)
    assert len(found(session, label="kind1")) == 79
    metrics, scores = train(out).metrics, scores_of(out)
    assert (metrics["classes"], metrics["images"], len(scores)) == (2, 15, 160)
    assert weakshot.load(out).classes == ["kind1", "kind2"]
    assert {row["train_label"] for row in scores.values() if row["weight"]} == {"kind1", "kind2"}
    assert [s for s, r in scores.items() if r["label"] == odd and r["weight"]] == [
        f"{odd}/flip, <b>.jpg"
    ]
    assert scores["kind2/right8.jpg"]["score"] == scores["kind2/right9.jpg"]["score"] == 0
    assert scores["kind3/right20.jpg"]["label"] == "kind1"
    session.status()
    assert session.summary()["changes"]["after"]["classes"] == 2
    (tmp_path / "more.csv").write_text("source,label,verdict\nkind3/right20.jpg,kind1,wrong\n")
    weakshot.run(config=out / "config.yaml", reviewed=tmp_path / "more.csv", quiet=True)
    assert scores_of(out)["kind3/right20.jpg"]["weight"] == 0
    session.status()
    session.undo("a"), session.undo("a")
    assert found(session, name=f"{odd}/right20")[0]["issue"] == "ok"
    assert train(out).metrics["classes"] == 4


def test_what_it_has_learnt_outlasts_a_training(out):
    session = Session(out)
    (card,) = found(session, name="kind1/right20")
    mark(session, "kind1/right20", "wrong")
    train(out)
    assert Session(out).run.verdicts.now.first_scores == {int(card["id"]): card["score"]}
    session.status()
    session.undo("a")
    assert found(session, name="kind1/right20")[0]["score"] == card["score"]


def test_an_export_follows_the_page(out, odd, tmp_path):
    session = Session(out)
    mark(session, "kind1/right20", "wrong")
    mark(session, "kind1/wrong0", "relabel", "kind2")
    mark(session, "kind3/right9.", "right")  # It is a test image too.
    session.mark_class("a", "kind3", "kind2")
    session.mark_class("a", odd, "")
    session.export(str(tmp_path / "cleaned"))
    while (command := session.status()["command"])["state"] == "running":
        time.sleep(0.1)
    assert command["state"] == "done", command
    written = {file.read_bytes(): file.parent.name for file in tmp_path.glob("cleaned/*/*")}
    web = locate(scores_of(out)["kind1/wrong0.jpg"]["input"])
    names = ("kind1/right20", "kind1/wrong0", "kind3/right9", "kind3/right20", f"{odd}/right20")
    fates = [written.get((web / f"{name}.jpg").read_bytes()) for name in names]
    assert fates == [None, "kind2", None, "kind2", None]


def test_a_run_without_its_store_is_indexed_again_and_left_as_it_is(out):
    before, results = found(Session(out)), (out / "metrics.json").read_bytes()
    shutil.rmtree(out / "store")
    session = Session(out)
    assert (found(session), (out / "metrics.json").read_bytes()) == (before, results)
    assert session.run.gallery.jpeg(int(before[0]["id"])).startswith(b"\xff\xd8")


def test_a_run_at_a_url(run_task, s3):
    out = run_task(s3.bucket / "run", base=None).out
    session = Session(out)
    (card,) = mark(session, "kind1/wrong0", "wrong")
    assert session.run.gallery.jpeg(int(card["id"])).startswith(b"\xff\xd8")
    assert b"kind1/wrong0.jpg,kind1,wrong" in (out / "verdicts.csv").read_bytes()
    assert Session(out).undo("a")["ids"] == [card["id"]]


def test_what_is_no_run_is_refused(command, tmp_path):
    status, _, said = command("review", tmp_path)
    assert (status, "is not a finished run" in said) == (2, True)
