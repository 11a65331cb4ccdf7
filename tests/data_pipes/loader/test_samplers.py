from collections import Counter

import numpy as np
import pytest

from weakshot.core.world import World
from weakshot.data_pipes.loader import samplers, streams
from weakshot.data_pipes.loader.samplers import ClassBatches, Epochs, Lanes, block_starts, steps_for

CASES = [
    (rng.integers(1, 400, rng.integers(1, 6)).tolist(), int(rng.integers(1, 90)))
    for rng in map(np.random.default_rng, range(25))
]


@pytest.mark.parametrize(("shards", "size"), [*CASES, ([1], 5), ([3], 3)])
@pytest.mark.parametrize("kind", [Lanes, lambda shards, *rest: Epochs(sum(shards), *rest)])
def test_every_row_is_seen_once_an_epoch_in_batches_of_one_size(kind, shards, size):
    sampler = kind(shards, size, 0)
    batches = [sampler.rows(step) for step in range(steps_for(3, sampler))]
    assert {len(batch) for batch in batches} == {min(size, sum(shards))}
    seen = np.bincount(np.concatenate(batches), minlength=sum(shards))
    assert set(seen) <= {3, 4}
    assert (seen == 4).sum() < sampler.size
    last = len(batches) - 1
    assert np.array_equal(kind(shards, size, 0).rows(last), batches[last])


def test_the_order_changes_with_the_seed_and_the_epoch():
    first, other = Lanes([640], 64, 0), Lanes([640], 64, 1)
    assert len({tuple(rows) for rows in (first.rows(0), first.rows(10), other.rows(0))}) == 3


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_ranks_share_few_blocks_and_hold_few_open(ranks):
    shards = [1024] * 64
    sampler, starts = Lanes(shards, 128, 0), block_starts(shards)
    epoch = np.stack([sampler.rows(step) for step in range(steps_for(1, sampler))])
    blocks = np.searchsorted(starts, epoch, "right") - 1
    fetched = sum(len(np.unique(blocks[:, World(rank, ranks).share(128)])) for rank in range(ranks))
    assert fetched <= 1.05 * (len(starts) - 1)
    middle = len(blocks) // 2 + 3
    assert len(np.intersect1d(blocks[:middle], blocks[middle:])) <= len(starts) / 10


def test_class_batches_hold_c_m_classes_in_equal_shares():
    labels = np.random.default_rng(0).permutation(np.repeat([-1, 0, 2, 3, 5, 7, 9], 30))
    sampler, drawn = ClassBatches(labels, 50, 4, 0, "base"), set()
    for step in range(20):
        rows = sampler.rows(step)
        assert len(set(rows)) == 50
        assert sorted(Counter(labels[rows]).values()) == [12, 12, 13, 13]
        drawn.update(labels[rows])
    assert drawn == {0, 2, 3, 5, 7, 9}
    assert np.array_equal(rows, ClassBatches(labels, 50, 4, 0, "base").rows(19))


def test_small_sets_fill_a_class_batch_by_repeating():
    rows = ClassBatches(np.array([0, 0, 1]), 8, 10, 0, "base").rows(0)
    assert Counter(rows.tolist()) == {0: 2, 1: 2, 2: 4}


@pytest.mark.parametrize("count", [500, 5003])
def test_windows_show_each_row_once_an_epoch_and_are_read_in_runs(count, monkeypatch):
    for module in (samplers, streams):
        monkeypatch.setattr(module, "WINDOW_ROWS", 1024)
    reads = []

    class Column:
        def __getitem__(self, rows):
            reads.append(1 + (np.diff(rows) != 1).sum())
            return rows[:, None]

    sampler = samplers.Windows(count, 64, 0)
    stream = streams.Stream(Column(), np.arange(count), sampler)
    batches = [*stream.batches(range(steps_for(3, sampler)), World())]
    seen = np.concatenate([batch.inputs[:, 0] for batch in batches])
    assert np.array_equal(seen, np.concatenate([batch.labels for batch in batches]))
    assert (np.sort(seen[: 3 * count].reshape(3, -1)) == np.arange(count)).all()
    assert np.mean(np.abs(np.diff(seen)) < samplers.RUN_ROWS) < 0.08
    assert sum(reads) < len(seen) / 14
    later = next(stream.batches(range(21, 22), World(rank=1, size=2)))
    assert np.array_equal(later.inputs, batches[21].inputs[32:])
