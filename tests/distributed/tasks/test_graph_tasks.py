import numpy as np
import pytest
import torch

from weakshot.core.ops.graphs.search import search
from weakshot.data_pipes.loader.feature_files import FeatureFile
from weakshot.data_pipes.loader.features import UnitRows
from weakshot.distributed.tasks import graphs
from weakshot.distributed.tasks.graphs import NeighbourFiles, find_neighbours
from weakshot.distributed.tasks.per_class import batch_by_rows
from weakshot.distributed.workers.base import IN_PROCESS

CLASSES = [range(30), range(30, 31), range(31, 281), range(281, 300)]
CPU = torch.device("cpu")


@pytest.fixture
def features(tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "BLOCK_ROWS", 70)
    np.save(
        tmp_path / "features.npy", np.random.default_rng(0).normal(size=(300, 9)).astype(np.float16)
    )
    return UnitRows(FeatureFile(tmp_path / "features.npy"), np.zeros(9, np.float32))


def test_a_split_and_interrupted_search_equals_a_whole_one(features, tmp_path):
    files, events = NeighbourFiles(tmp_path / "graph"), []

    def interrupt(event):
        events.append(event)
        if len(events) == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        find_neighbours(IN_PROCESS, features, CLASSES, 80, files, interrupt)
    find_neighbours(IN_PROCESS, features, CLASSES, 80, files, events.append)
    assert (events[5].images, events[5].earlier) == (100, True)
    assert sum(event.images for event in events[5:]) == 300
    assert len(list(files.folder.iterdir())) == len(CLASSES)
    for rows in CLASSES:
        torch.testing.assert_close(files.read(rows, CPU), search(features.read(rows, CPU), 80))


def test_small_classes_are_packed_together_and_the_largest_go_first():
    assert batch_by_rows(CLASSES, 40) == [[CLASSES[2]], [CLASSES[0]], [CLASSES[3], CLASSES[1]]]


@pytest.mark.parametrize(("rank", "is_exact"), [(6, False), (600, True)])
def test_a_large_class_is_approximated_unless_that_would_gain_nothing(
    tmp_path, monkeypatch, rank, is_exact
):
    monkeypatch.setattr(graphs, "EXACT_ROWS", 1000)
    monkeypatch.setattr(graphs, "BLOCK_ROWS", 900)
    rng, classes, events = np.random.default_rng(0), [range(950), range(950, 3500)], []
    values = rng.normal(size=(3500, rank)) @ np.eye(rank, 600)
    np.save(tmp_path / "features.npy", values.astype(np.float16))
    features = UnitRows(FeatureFile(tmp_path / "features.npy"), np.zeros(600, np.float32))
    files = NeighbourFiles(tmp_path / "graph")
    find_neighbours(IN_PROCESS, features, classes, 10, files, events.append, exact=False)
    assert sum(event.images for event in events) == 3500
    recalls = []
    for rows in classes:
        found, wanted = files.read(rows, CPU).index, search(features.read(rows, CPU), 10).index
        recalls.append(float((found[:, None] == wanted[..., None]).any(2).float().mean()))
    assert recalls[0] > 0.999
    assert recalls[1] > 0.95
    assert (recalls[1] > 0.999) == is_exact
