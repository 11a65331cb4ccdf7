import numpy as np
import pytest
import torch

from weakshot.core.ops.graphs.search import search
from weakshot.data_pipes.loader.features import FeatureFile, UnitRows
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
