import numpy as np
import pytest

from weakshot.core.errors import UsageError
from weakshot.data_pipes.loader.features import JoinedFeatures, open_features, write_features


def write(folder, samples, values):
    write_features(folder, samples, np.array_split(values, 7), values.shape[1], "fingerprint")
    return open_features(folder)


def test_rows_are_regrouped_by_class_and_join_back_on_id(tmp_path, packed):
    values = np.random.default_rng(0).normal(size=(len(packed), 5)).astype(np.float16)
    store = write(tmp_path / "a", packed, values)
    for name, rows in zip(store.classes, store.class_rows(), strict=True):
        assert np.array_equal(store.file.read(rows), values[packed.column("label") == name])
    assert store.mean == pytest.approx(values.astype(float).mean(0))
    joined = JoinedFeatures([(store, packed), (write(tmp_path / "b", packed, -values), packed)])
    assert np.array_equal(joined[np.array([100, 7, 4])], [-values[4], values[7], values[4]])


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e6])
def test_features_that_half_precision_cannot_hold_are_refused_by_name(tmp_path, packed, bad):
    values = np.zeros((len(packed), 3), np.float32)
    values[40, 1] = bad
    with pytest.raises(UsageError, match=packed.column("source")[40]):
        write(tmp_path, packed, values)
    assert not list(tmp_path.iterdir())
