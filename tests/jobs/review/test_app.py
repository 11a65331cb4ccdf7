"""`weakshot review` as a process of its own, in a real Chromium."""

import http.client
import subprocess
import sys
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import psutil
import pytest

expect = pytest.importorskip("playwright.sync_api").expect


@contextmanager
def serving(out):
    command = [sys.executable, "-m", "weakshot", "review", out]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.link = process.stdout.readline().split()[-1]
            yield process
        finally:
            process.kill()


@pytest.fixture
def app(out):
    with serving(out) as process:
        yield process


@pytest.fixture
def page(browser, app):
    """Any dialog, script error or request to another address fails the test."""
    troubles = []
    with browser.new_context() as context:
        page = context.new_page()
        for event in ("dialog", "pageerror"):
            page.on(event, lambda trouble: troubles.append(trouble))
        page.on("request", lambda r: "//127.0.0.1:" in r.url or troubles.append(r.url))
        page.goto(app.link)
        page.wait_for_selector("figure")
        yield page
    assert not troubles


@pytest.fixture
def saved(out, rows_of):
    return lambda: {r["source"] or r["label"]: r["verdict"] for r in rows_of(out / "verdicts.csv")}


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_it_answers_only_its_own_link_on_loopback(app, out, original):
    link = urlsplit(app.link)

    def status(path, body=None, **headers):
        with closing(http.client.HTTPConnection(link.hostname, link.port)) as connection:
            connection.request("POST" if body else "GET", path, body, headers)
            return connection.getresponse().status

    undo, tab = f"{link.path}api/undo", b'{"tab": "a"}'
    assert (status(link.path), status(undo, tab, Origin=f"http://{link.netloc}")) == (200, 200)
    assert {status("/"), status("/other/app.js"), status("/api/undo", tab)} == {403}
    assert {status(link.path, Host="localhost.example"), status(undo, tab, Origin="null")} == {403}
    assert status(undo, tab, Origin="http://127.0.0.1:1") == 403
    others = ("image/1", f"image/{2**70}", "server.py", "..%2Fconfig.yaml", "image/../metrics.json")
    assert {status(link.path + name) for name in others} == {404}
    assert status(f"{link.path}api/_writable", b"{}") == 404
    assert {status(undo, body) for body in (b"[]", b"{", b'{"tab": "../x"}')} == {400}
    assert {c.laddr.ip for c in psutil.Process(app.pid).net_connections()} == {"127.0.0.1"}
    assert not any("libtorch" in part.path for part in psutil.Process(app.pid).memory_maps())


def test_a_review_by_keyboard_survives_a_kill(page, app, out, odd, saved):
    assert page.locator("#classes bdi").all_text_contents()[:3] == ["All classes", odd, "kind1"]
    page.keyboard.type("gkind1\n")
    expect(page.locator("section .chosen")).to_be_visible()
    size = page.locator("section:first-child figure").count()
    press(page, "Shift+W")
    expect(page.locator(".wrong")).to_have_count(size)
    page.keyboard.type("/flip")
    expect(page.locator("#total")).to_have_text("0 images")  # It is not of this class.
    page.click("text=All classes")
    expect(page.locator("figure")).to_have_count(1)
    press(page, "ArrowRight", "Enter")
    expect(page.locator("#examples h3")).to_have_text([f"Filed under: {odd}", "Suggested: kind1"])
    assert page.locator("#large").evaluate("i => i.decode().then(() => i.naturalWidth)") == 42
    press(page, "s")
    expect(page.locator("figure")).to_have_attribute("data-mark", "→ kind1")
    app.kill()
    assert sorted(saved().values()) == ["relabel", *["wrong"] * size]
    press(page, "w")
    expect(page.locator("#toast")).to_contain_text("nothing more is saved")
    expect(page.locator(".wrong")).to_have_count(0)
    with serving(out) as again:
        page.goto(again.link)
        expect(page.locator("#estimate")).to_contain_text(f"{size + 1} reviewed")
        press(page, "h")
        page.click("#entries div:last-child button")
        expect(page.locator("#entries div")).to_have_count(1)
        assert [*saved().values()] == ["relabel"]


def test_only_chosen_images_are_marked_and_the_place_is_kept(page, saved):
    page.locator("figure").first.click()
    page.dblclick("[data-key=w]")
    for _ in range(4):
        page.keyboard.down("r")  # After the first, these are repeats.
    page.keyboard.up("r")
    press(page, "Space", "Space", "Shift+ArrowRight", "Shift+ArrowRight", "w")
    expect(page.locator(".wrong")).to_have_count(4)
    page.evaluate("document.querySelector('main').scrollTop = 2000")
    press(page, "r")
    expect(page.locator("#status")).to_contain_text("off the screen")
    assert sorted(saved().values()) == ["right", *["wrong"] * 4]
    press(page, "]")
    expect(page.locator("figure")).to_have_count(39)
    press(page, "ArrowDown")
    source = page.get_attribute(".chosen", "title")
    key = page.get_attribute(".chosen img", "src").removeprefix("image/")
    page.wait_for_url(lambda url: key in url)
    page.reload()
    expect(page.locator(".chosen")).to_have_attribute("title", source)
    press(page, "u", "u")
    expect(page.locator("#estimate")).to_contain_text("1 reviewed")


def test_a_selection_holds_only_what_the_user_put_in_it(page, saved):
    page.keyboard.type("gkind1\n")
    expect(page.locator("section .chosen")).to_be_visible()
    last = page.locator("section:last-child figure")
    for figure in (last.nth(0), last.nth(1), last.nth(1)):
        figure.click(modifiers=["Control"])
    press(page, "Shift+W")
    expect(page.locator("#estimate")).to_contain_text("1 reviewed")
    assert saved() == {last.first.get_attribute("title"): "wrong"}


def test_two_tabs_see_each_other_and_undo_their_own(page, saved):
    other = page.context.new_page()
    other.goto(page.url)
    page.locator("figure").first.click()
    other.locator("figure").nth(1).click()
    press(page, "r")
    press(other, "w")
    for tab in (page, other):
        expect(tab.locator("figure[data-mark]")).to_have_count(2)
    press(page, "u", "u")
    expect(page.locator("#toast")).to_contain_text("nothing to undo")
    assert [*saved().values()] == ["wrong"]


def test_teaching_merging_training_and_exporting(page, saved, tmp_path):
    press(page, "t")
    for count in range(1, 8):
        expect(page.locator(".chosen:not([data-mark], .saving)")).to_have_count(1)
        expect(page.locator("#viewer")).to_be_visible()
        press(page, "w" if "wrong" in page.get_attribute(".chosen", "title") else "r")
        expect(page.locator("#estimate")).to_contain_text(f"{count} reviewed")
    page.keyboard.type("gkind3\n")
    expect(page.locator("#title")).to_have_text("kind3")
    press(page, "Shift+M")
    page.keyboard.type("kind2\n")
    expect(page.locator("#title")).to_have_text("kind2")
    assert saved()["kind3"] == "merge"
    page.click("text=Train again")
    expect(page.locator("#progress")).to_be_visible()
    expect(page.locator("#work-title")).to_have_text("Trained again", timeout=200_000)
    expect(page.locator("#changes tr:last-child td")).to_have_text(["Classes", "4", "3"])
    page.click("#work-close")
    page.click("[data-key=export]")
    page.fill("#export-path", str(tmp_path / "a; $(b).csv"))
    press(page, "Enter")
    expect(page.locator("#work-title")).to_have_text("Exported", timeout=200_000)
    assert "kind3/right20.jpg,kind2" in (tmp_path / "a; $(b).csv").read_text()
