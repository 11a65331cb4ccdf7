import pytest


@pytest.fixture(scope="session")
def miniatures(tmp_path_factory):
    from weakshot.benchmarks.fixtures.miniatures import write_all

    write_all(root := tmp_path_factory.mktemp("miniatures"), None)
    return root
