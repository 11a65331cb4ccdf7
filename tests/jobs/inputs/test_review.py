import shutil

import pyarrow.parquet as pq
import pytest

from weakshot.core.errors import UsageError
from weakshot.jobs.inputs.class_names import class_named
from weakshot.jobs.inputs.review import read_marks

REVIEW = """source,label,verdict,new_label
kind0/wrong0.jpg,kind0,right,
kind1/right9.jpg,kind1,wrong,
kind2/right9.jpg,kind2,relabel,kind3
"""


@pytest.fixture
def reviewed(run_task, finished, tmp_path):
    shutil.copytree(finished.out / "store", tmp_path / "run" / "store")

    def run(text, **settings):
        (tmp_path / "review.csv").write_text(text)
        return run_task(tmp_path / "run", reviewed=tmp_path / "review.csv", **settings)

    return run


@pytest.mark.parametrize("method", ["auto", "simtrans", "gcn", "plain"])
def test_verdicts_overrule_any_method_and_only_later_stages_are_redone(reviewed, task, method):
    settings = {"method": method, "clean": task / "everything", "epochs": 3}
    settings["duplicates__keep_test_copies"] = True
    assert reviewed("source,verdict\n", **settings).metrics["web_images"] == 96
    run = reviewed(REVIEW, **settings)
    rows = {row["source"]: row for row in pq.read_table(run.out / "scores.parquet").to_pylist()}
    marked = [rows[line.split(",")[0]] for line in REVIEW.splitlines()[1:]]
    got = [(row["score"], row["weight"], row["suggested_label"]) for row in marked]
    assert got == [(1, 1, "kind0"), (0, 0, None), (0, 1, "kind3")]
    if method == "auto":
        assert [row["issue"] for row in marked] == ["ok", "outlier", "mislabeled"]
    redone = {title for title, stage in run.metrics["stages"].items() if not stage["reused"]}
    assert "train classifier" in redone
    assert redone <= {
        "gather verified",
        "score",
        "train classifier",
        "calibrate",
        "evaluate test",
        "draw thumbnails",
    }


def test_a_relabelled_image_trains_as_its_new_class(reviewed):
    rows = [f"kind{a}/right{n}.jpg,kind{1 - a}\n" for a in (0, 1) for n in range(6, 24)]
    figures = reviewed("source,new_label,verdict\n" + "".join(rows), method="auto").metrics[
        "per_class"
    ]
    assert [figure["top1"] for figure in figures.values()] == [0, 0, 100, 100]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + REVIEW.replace("\n", "\r\n"),
        REVIEW.replace(",", ";").replace("source", "Source").replace("new_label", "New label"),
        REVIEW.replace(",", "\t").replace("\tright", "\t RIGHT ").replace("relabel", "Relabelled"),
        "Checked on Monday\n\n" + REVIEW + "kind3/right7.jpg,kind3,,\n,,,\n",
        REVIEW.replace("relabel", "wrong"),
    ],
)
def test_a_review_as_a_spreadsheet_saves_it_reads_the_same(tmp_path, text):
    for name, content in (("a.csv", REVIEW), ("b.csv", text)):
        (tmp_path / name).write_bytes(content.encode())
    first, second = ([m[:5] for m in read_marks(tmp_path / n)] for n in ("a.csv", "b.csv"))
    assert (first, len(first)) == (second, 3)


def test_class_names_survive_a_spreadsheet():
    classes = ["007", "1.10", "Sea lion", "nan"]
    assert [class_named(text, classes, "") for text in ("7", "1.1", "sea_lion", "nan")] == classes
    with pytest.raises(UsageError, match="several"):
        class_named("7.0", ["7", "007"], "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,label\nkind0/right9.jpg,kind0\n", "needs one `verdict` column"),
        (
            REVIEW.replace(",right,", ",maybe,"),
            "line 2: 'maybe' is not right, wrong, relabel",
        ),
        (REVIEW.replace("kind3", ""), "line 4: a relabelled image needs its class"),
        (REVIEW.replace("kind3", "kind9"), "line 4: 'kind9' names none of the classes"),
        (REVIEW.replace(",right,", ",right,kind2"), "line 2 is marked right, yet"),
        (REVIEW.replace("kind1,wrong", "kind2,right"), "is filed under 'kind1', not 'kind2'"),
        (REVIEW + "kind0/wrong0.jpg,,wrong\n", "line 2 and .*line 5 disagree"),
        ("source,verdict\nother.jpg,right\n", "the review of another set"),
    ],
)
def test_an_unclear_review_is_refused_by_its_line(reviewed, text, message):
    with pytest.raises(UsageError, match=message):
        reviewed(text)


def test_verdicts_on_images_that_are_gone_are_counted(reviewed):
    notes = reviewed(REVIEW + "kind0/gone.jpg,kind0,wrong\n", epochs=1).metrics["notes"]
    assert notes[0].startswith("1 verdicts are kept but not used, such as that on kind0/gone.jpg")


def test_a_review_of_every_image_counts_names_with_outer_spaces(reviewed, task, tmp_path):
    web = shutil.copytree(task / "web", tmp_path / "web")
    (web / "kind0").rename(web / " kind0")
    rows = [f'"{path.relative_to(web)}",right\n' for path in web.glob("*/*")]
    run = reviewed("source,verdict\n" + "".join(rows), web=web, method="auto", epochs=1)
    assert set(pq.read_table(run.out / "scores.parquet")["score"].to_pylist()) == {1}
    assert '[" kind0/right6.jpg", "kind0", "right"' in (run.out / "report.html").read_text()
