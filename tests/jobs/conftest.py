import csv
import shutil

import pytest

pytest.importorskip("pydantic")

SMALL = {
    "backbone": "test_resnet",
    "image_size": 32,
    "workers": 1,
    "network.pretrained": False,
    "engine.precision": "float32",
    "simnet.hidden": 64,
    "simnet.head_steps": 60,
    "report.baselines": False,
    "report.estimate": False,
}


@pytest.fixture(scope="module", autouse=True)
def _short_schedules():
    """These floors suit real data, and would be half of a small run's time.

    Other modules read both through their module, so the order of imports does not matter.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("weakshot.jobs.pipeline.schedules.MIN_HEAD_STEPS", 250)
        patch.setattr("weakshot.jobs.stages.evaluate.PAIR_BATCHES", 20)
        yield


@pytest.fixture(scope="session")
def small():
    """Settings that make a run take about a second, with no download."""
    return SMALL


@pytest.fixture(scope="session")
def run_task(task):
    """run_task(out, **settings), with `__` for a dot. A setting of None is left out."""
    import weakshot

    def run(out, **settings):
        given = SMALL | {role: task / role for role in ("web", "base", "test")}
        given |= {name.replace("__", "."): value for name, value in settings.items()}
        given.setdefault("method", given["base"] and "simtrans")
        return weakshot.run(out=out, settings=given, quiet=True)

    return run


@pytest.fixture(scope="module")
def finished(run_task, tmp_path_factory):
    return run_task(tmp_path_factory.mktemp("finished"))


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="session")
def rows_of():
    def read(file):
        with file.open(newline="", encoding="utf-8") as opened:
            return list(csv.DictReader(opened))

    return read
