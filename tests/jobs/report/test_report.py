"""The report in a real Chromium."""

import csv
import shutil

import pyarrow.parquet as pq
import pytest

from weakshot.jobs.inputs.review import read_marks
from weakshot.jobs.report import page as report_page
from weakshot.jobs.report import sheets

ODD = """=1+1 <img src=x onerror=alert(1)>"'&amp;"""


@pytest.fixture(scope="module")
def settings(task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    for role in ("web", "test"):
        shutil.copytree(task / role, folder / role)
        (folder / role / "kind0").rename(folder / role / ODD)
    web = folder / "web"
    (web / "kind1/right6.jpg").rename(web / ODD / "@flip, <b>.jpg")
    shutil.copy(web / "kind2/right6.jpg", web / "kind2/<i>copy.jpg")
    (web / "kind3/<script>.jpg").touch()
    overrides = {"web": web, "test": folder / "test", "store": folder / "store", "base": None}
    return overrides | {"report__baselines": True}


@pytest.fixture(scope="module")
def run(run_task, settings):
    return run_task(settings["web"].parent / "run", **settings)


@pytest.fixture
def page(browser, run):
    """Any dialog, error or request to the outside fails the test."""
    troubles = []
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        for event in ("dialog", "pageerror", "console"):
            page.on(event, lambda trouble: troubles.append(trouble))
        page.on("request", lambda r: r.url.startswith("http") and troubles.append(r.url))
        page.goto((run.out / "report.html").as_uri())
        yield page
    assert not troubles


def download(page, path):
    with page.expect_download() as coming:
        page.click("#download")
    coming.value.save_as(path)
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [row[:4] for row in csv.reader(file)][1:]


def test_names_stay_text_and_every_part_is_there(page):
    assert page.locator("section h3").all_text_contents() == [ODD, "kind1", "kind2", "kind3"]
    assert page.locator("section:first-of-type h4").all_text_contents() == list(sheets.ROWS)
    text = page.text_content("body")
    for part in (
        "kind3/<script>.jpg",
        "kind2/<i>copy.jpg",
        "classification loss",
        "balanced top-1",
    ):
        assert part in text
    assert page.locator(".bars span").all_text_contents() == ["this run", "plain"]
    page.locator("figure").first.scroll_into_view_if_needed()
    assert (
        page.locator("figure img").first.evaluate("i => i.decode().then(() => i.naturalWidth)")
        == 42
    )


def test_the_class_table_sorts(page):
    def column(number):
        return [
            text.strip()
            for text in page.locator(f"#class-table td:nth-child({number})").all_text_contents()
        ]

    page.click("th:has-text('Images')")
    assert column(2) == ["25", "25", "24", "23"]
    page.click("th:has-text('Images')")
    assert (column(2), column(1)[0]) == (["23", "24", "25", "25"], "kind1")


def test_a_review_by_mouse_and_keyboard_reaches_the_next_run(page, run_task, settings, tmp_path):
    figures = page.locator("section:nth-of-type(2) figure")
    first, second, third = (figures.nth(at).get_attribute("title") for at in range(3))
    page.click("figure[title*='@flip']")
    page.keyboard.press("s")
    figures.first.click()
    page.click("button[data-key=w]")
    page.keyboard.type("rl=1+\nw")
    page.keyboard.press("u")
    page.reload()
    assert page.locator("figure[data-mark]").count() == 4
    rows = download(page, tmp_path / "review.csv")
    assert rows == [
        [f"'{ODD}/@flip, <b>.jpg", f"'{ODD}", "relabel", "kind1"],
        [first, "kind1", "wrong", ""],
        [second, "kind1", "right", ""],
        [third, "kind1", "relabel", f"'{ODD}"],
    ]
    late = page.locator("figure").last.get_attribute("title")
    page.locator("figure").last.click()
    page.keyboard.press("w")
    again = run_task(tmp_path / "run", reviewed=tmp_path / "review.csv", **settings)
    scores = {r["source"]: r for r in pq.read_table(again.out / "scores.parquet").to_pylist()}
    assert [scores[s]["suggested_label"] for s in (first, second, third)] == [None, "kind1", ODD]
    page.goto((again.out / "report.html").as_uri())
    assert page.text_content("#waiting") == "1 mark not downloaded"
    page.click(f".reviewed figure.wrong[title='{first}']")
    page.keyboard.press("c")
    rows[1][2] = "none"
    assert download(page, tmp_path / "more.csv") == [*rows, [late, "kind3", "wrong", ""]]
    assert page.text_content("#waiting") == ""
    passed_on = [mark.is_passed_on for mark in read_marks(tmp_path / "more.csv")]
    assert passed_on == [True, False, True, True, False]


def test_two_tabs_keep_each_others_marks(page):
    other = page.context.new_page()
    other.goto(page.url)
    page.locator("figure").first.click()
    page.keyboard.press("r")
    other.locator("figure.right").wait_for(timeout=5000)
    other.locator("figure").nth(1).click()
    other.keyboard.press("w")
    page.locator("figure.wrong").wait_for(timeout=5000)
    page.reload()
    assert page.text_content("#count") == "2"


def test_undo_brings_back_the_verdict_that_was_replaced(page):
    for key in ("ArrowRight", "r", "ArrowLeft", "w", "u"):
        page.keyboard.press(key)
    assert page.locator("figure").first.get_attribute("data-mark") == "right"
    page.reload()
    page.keyboard.press("u")
    assert page.text_content("#count") == "0"


def test_no_slip_marks_an_image_that_was_not_chosen(page):
    page.keyboard.type("gkind2\n")
    first = page.get_attribute(".chosen", "title")
    page.dblclick("[data-key=w]")
    for _ in range(4):
        page.keyboard.down("r")  # After the first, these are repeats.
    page.keyboard.up("r")
    page.keyboard.press("Space")
    assert page.text_content("#question") == "Is this “kind2”?"
    assert page.locator("#examples img").count() == 6
    page.keyboard.press("Escape")
    page.evaluate("scrollTo(0, 0)")
    page.keyboard.press("w")
    assert (page.text_content("#count"), page.get_attribute(".wrong", "title")) == ("2", first)
    chosen = page.get_attribute(".chosen", "title")
    page.reload()
    assert page.get_attribute(".chosen", "title") == chosen


def test_every_flagged_image_and_every_copy_is_shown(
    page, run_task, settings, tmp_path, monkeypatch
):
    monkeypatch.setattr(sheets, "MAX_PER_ROW", 1)
    run = run_task(tmp_path, **settings)
    flagged = sum(run.metrics["issues"].get(issue, 0) for issue in ("mislabeled", "outlier"))
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto((run.out / "report.html").as_uri())
    assert page.text_content("h1").startswith(f"{flagged} of 97 web images look wrong")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.check("#only-flagged")
    assert page.locator("figure:not([hidden])").count() == flagged > 12
    page.fill("#find", "FLIP")
    assert (page.locator("figure:not([hidden])").count(), page.locator(".group img").count()) == (
        1,
        2,
    )


def test_a_class_is_found_whatever_its_accents_and_spacing_and_after_a_typo(page):
    page.keyboard.press("ArrowRight")
    page.keyboard.type("ltypo\n")
    page.keyboard.press("Escape")
    page.keyboard.type("lkínd 2\n")
    assert page.locator("figure").first.get_attribute("data-mark") == "→ kind2"


def test_pictures_shrink_to_fit_the_size_limit(run, run_task, settings, tmp_path, monkeypatch):
    size = (run.out / "report.html").stat().st_size
    monkeypatch.setattr(report_page, "MAX_BYTES", size - 10_000)
    assert (run_task(tmp_path, **settings).out / "report.html").stat().st_size <= size - 10_000
    monkeypatch.setattr(sheets, "MAX_PICTURES", 9)
    (tmp_path / "report.html").unlink()
    text = (run_task(tmp_path, **settings).out / "report.html").read_text()
    assert (text.count("<figure"), "Only the 3 lowest scored classes" in text) == (9, True)
