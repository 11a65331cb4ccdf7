import numpy as np
import pytest

from weakshot.core.errors import UsageError
from weakshot.data_pipes.sources import npz
from weakshot.data_pipes.sources.npz import open_archive

FEATURES, LABELS = np.arange(50.0).reshape(10, 5), np.arange(10) % 3


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("features", "labels"),
    [
        (FEATURES.astype(np.float16), LABELS.astype(str)),
        (FEATURES.astype(">f4"), LABELS.astype(bytes)),
        (np.asfortranarray(FEATURES), LABELS.astype(float)),
        (FEATURES.astype(np.uint8), LABELS[:, None]),
    ],
)
def test_arrays_as_people_save_them_read_the_same_in_chunks(
    tmp_path, save, features, labels, monkeypatch
):
    monkeypatch.setattr(npz, "_CHUNK_ROWS", 4)
    save(tmp_path / "a.npz", labels=labels, features=features, other=[1])
    archive = open_archive(tmp_path / "a.npz")
    chunks = list(archive.chunks())
    assert [len(chunk) for chunk in chunks] == [4, 4, 2]
    assert np.array_equal(np.concatenate(chunks), FEATURES)
    assert archive.table["label"].to_pylist() == list("0120120120")


def test_ids_survive_appended_rows_and_the_fingerprint_does_not(tmp_path):
    np.savez(tmp_path / "a.npz", features=FEATURES[:2], labels=LABELS[:2])
    np.savez(tmp_path / "b.npz", features=FEATURES, labels=LABELS)
    short, long = open_archive(tmp_path / "a.npz"), open_archive(tmp_path / "b.npz")
    assert np.array_equal(short.column("id"), long.column("id")[:2])
    assert len(set(long.column("id"))) == 10
    assert short.fingerprint != long.fingerprint


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": FEATURES, "y": LABELS}, "holds x, y. Save it with"),
        ({"features": FEATURES[0], "labels": LABELS}, r"shape \[N, D\]"),
        (
            {"features": FEATURES, "labels": LABELS[1:]},
            r"10 rows of features, but labels of shape \[9\]",
        ),
        (
            {"features": FEATURES, "labels": LABELS.astype(object)},
            "pickle, which weakshot never loads",
        ),
        ({"features": FEATURES, "labels": LABELS / 2}, "whole numbers or text, not 0.5"),
    ],
)
def test_a_wrong_archive_gets_its_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UsageError, match=message):
        open_archive(tmp_path / "a.npz")


def test_a_cut_or_altered_archive_is_named(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, features=np.ones((9000, 5)), labels=np.zeros(9000))
    whole = path.read_bytes()
    for data in (whole[:-99], whole[:99_000] + b"\1" + whole[99_001:]):
        path.write_bytes(data)
        with pytest.raises(UsageError, match=r"a\.npz is damaged"):
            list(open_archive(path).chunks())
