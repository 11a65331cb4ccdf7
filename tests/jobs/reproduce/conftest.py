import csv

import pytest


@pytest.fixture(scope="session")
def miniatures(tmp_path_factory):
    from weakshot.benchmarks.fixtures.miniatures import write_all

    write_all(root := tmp_path_factory.mktemp("miniatures"), None)
    return root


@pytest.fixture(scope="session")
def rows_of():
    def read(file):
        with file.open(newline="", encoding="utf-8") as opened:
            return list(csv.DictReader(opened))

    return read
