import shutil

import pytest

ODD = """=1+1 <img src=x onerror=alert(1)>"'&amp;"""


@pytest.fixture(scope="session")
def odd():
    """The first class's name. The others are kind1 to kind3."""
    return ODD


@pytest.fixture(scope="module")
def original(run_task, task, write_classes, tmp_path_factory):
    """A run of auto on 160 files, with a flip, a copy within a class and a copy of a test image."""
    folder = tmp_path_factory.mktemp("review")
    web = write_classes(folder / "web", range(4), 40, wrong=8)
    shutil.copytree(task / "test", folder / "test")
    write_classes(folder / "clean", range(1, 4), 2, seed=5)
    for role in ("web", "test"):
        (folder / role / "kind0").rename(folder / role / ODD)
    (web / "kind1/right8.jpg").rename(web / ODD / "flip, <b>.jpg")
    (web / "kind2/right9.jpg").write_bytes((web / "kind2/right8.jpg").read_bytes())
    (web / "kind3/right9.jpg").write_bytes((folder / "test/kind3/right0.jpg").read_bytes())
    sets = {role: folder / role for role in ("web", "test", "clean")}
    return run_task(folder / "run", base=None, method="auto", **sets).out


@pytest.fixture
def out(original, tmp_path):
    """A copy of that run, which also shows that a run can be moved."""
    return shutil.copytree(original, tmp_path / "run")
