import numpy as np
import pytest

from weakshot.core.errors import UsageError
from weakshot.data_pipes.loader import feature_files
from weakshot.data_pipes.loader.feature_cache import FeatureCache
from weakshot.data_pipes.loader.features import JoinedFeatures, open_features, write_features


def write(folder, samples, values):
    write_features(folder, samples, np.array_split(values, 7), values.shape[1], "fingerprint")
    return open_features(folder)


@pytest.mark.parametrize("part_rows", [1, 14, 33, 1000])
def test_rows_are_regrouped_by_class_and_join_back_on_id(tmp_path, packed, monkeypatch, part_rows):
    monkeypatch.setattr(feature_files, "PART_VALUES", 5 * part_rows)
    monkeypatch.setattr(feature_files, "_MAX_READ_ROWS", 9)
    values = np.random.default_rng(0).normal(size=(len(packed), 5)).astype(np.float16)
    store = write(tmp_path / "a", packed, values)
    for name, rows in zip(store.classes, store.class_rows(), strict=True):
        assert np.array_equal(store.file.read(rows), values[packed.column("label") == name])
    assert store.mean == pytest.approx(values.astype(float).mean(0))
    joined = JoinedFeatures([(store, packed), (write(tmp_path / "b", packed, -values), packed)])
    assert np.array_equal(joined[np.array([100, 7, 4])], [-values[4], values[7], values[4]])
    rows = np.random.default_rng(0).integers(len(packed), size=300)
    assert np.array_equal(JoinedFeatures([(store, packed)])[rows], values[rows])
    assert len([*(tmp_path / "a").glob("*.npy")]) == -(-len(packed) // part_rows)


def test_a_file_that_is_cut_short_is_refused(tmp_path, packed):
    store = write(tmp_path, packed, np.ones((len(packed), 5), np.float16))
    store.file.path.write_bytes(store.file.path.read_bytes()[:-2])
    with pytest.raises(UsageError, match="cut short"):
        store.file.read(range(len(store)))


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e6])
def test_features_that_half_precision_cannot_hold_are_refused_by_name(tmp_path, packed, bad):
    values = np.zeros((len(packed), 3), np.float32)
    values[40, 1] = bad
    with pytest.raises(UsageError, match=packed.column("source")[40]):
        write(tmp_path, packed, values)
    assert not list(tmp_path.iterdir())


def test_the_cache_gives_each_key_its_row_from_any_segment(tmp_path):
    cache, rng = FeatureCache(tmp_path), np.random.default_rng(0)
    assert cache.lacks(np.array([5, 5, 6])).tolist() == [True, False, True]
    for keys in (np.arange(40), rng.permutation(np.arange(30, 90)), np.arange(500, 510)):
        cache.add(keys, np.stack([keys, -keys], 1).astype(np.float16))
    assert cache.lacks(np.array([89, 90, 0, 90, 999])).tolist() == [False, True, False, False, True]
    wanted = rng.integers(90, size=200)
    rows, chunks = cache.find(wanted).read()
    assert sorted(rows) == [*range(200)]
    np.testing.assert_array_equal(np.concatenate([*chunks])[:, 0], wanted[rows])
