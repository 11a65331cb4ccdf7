import io

import numpy as np
import pytest

from weakshot.core.errors import UsageError
from weakshot.data_pipes.loader.reader import ShardReader
from weakshot.data_pipes.manifest import open_pack
from weakshot.data_pipes.packing import pack
from weakshot.data_pipes.packing.pack import plan_pack
from weakshot.data_pipes.sources.kinds import open_source
from weakshot.data_pipes.sources.spec import parse_spec
from weakshot.data_pipes.storage import remote
from weakshot.data_pipes.storage.cache import Cache, local_copy, node_cache
from weakshot.data_pipes.storage.locations import locate, open_binary
from weakshot.distributed.tasks.packing import write_pack


def upload(folder, target):
    for file in folder.rglob("*"):
        if file.is_file():
            (target / file.relative_to(folder).as_posix()).upload(file)
    return target


def cut_replies(s3, times, size=1000):
    left = [True] * times
    s3.cuts = lambda reply: (
        reply.method == "GET" and reply.size > size and bool(left) and left.pop()
    )
    return left


def test_loose_objects_pack_to_a_bucket_as_their_folder_does(s3, task, packed, monkeypatch):
    monkeypatch.setattr(pack, "SHARD_IMAGES", 20)
    listing = open_source([parse_spec(upload(task / "web", s3.bucket / "my web"))])
    left = cut_replies(s3, 3)
    write_pack(plan_pack(listing, s3.bucket / "pack", pack.ImageFormat(256, 90)))
    there = open_pack(s3.bucket / "pack")
    assert (there.table, there.fingerprint, left) == (packed.table, packed.fingerprint, [])
    assert there.shards[2].path.read_bytes() == packed.shards[2].path.read_bytes()
    assert not (s3.bucket / "pack" / pack.PARTS).exists()


def test_a_table_names_objects_with_odd_keys(s3, tmp_path, encoded):
    names = ["a b/[1]*.jpg", "x.jpg?width=640", *(f"many/{n}.jpg" for n in range(20))]
    (tmp_path / "image").write_bytes(encoded(0))
    for name in names:
        (s3.bucket / name).upload(tmp_path / "image")
    rows = [*(f"../{name}" for name in names[1:]), s3.bucket / names[0], "../many/gone.jpg"]
    (tmp_path / "t.csv").write_text("".join(f"{row},owl\n" for row in rows))
    (s3.bucket / "lists/t.csv").upload(tmp_path / "t.csv")
    listing = open_source([parse_spec(s3.bucket / "lists/t.csv")])
    assert [entry.read(listing.root) for entry in listing.entries] == [encoded(0)] * 22
    assert [row.source for row in listing.skipped] == ["../many/gone.jpg"]


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize(("gib", "again"), [("1", False), ("0", True)])
def test_reads_cut_halfway_are_retried_and_a_set_that_fits_is_cached(
    s3, packed, monkeypatch, blocks, gib, again
):
    monkeypatch.setenv("WEAKSHOT_CACHE_GIB", gib)
    there = open_pack(upload(packed.shards[0].path.parent, s3.bucket))
    rows, left = np.random.default_rng(0).permutation(96), cut_replies(s3, 2)
    wanted = [image.tobytes() for image in ShardReader(packed, blocks=False).read(rows)]
    for _ in range(2):
        s3.served.clear()
        assert [i.tobytes() for i in ShardReader(there, blocks=blocks).read(rows)] == wanted
    assert (left, bool(s3.served)) == ([], again)


def test_storage_that_keeps_failing_stops_the_work_by_name(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0,))
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    (tmp_path / "x").write_bytes(bytes(5000))
    (s3.bucket / "x").upload(tmp_path / "x")
    cut_replies(s3, 99)
    with pytest.raises(remote.StorageError, match=r"2 attempts failed.*/x'"):
        (s3.bucket / "x").read_bytes()


def test_a_changed_object_is_fetched_again(s3, tmp_path):
    for text in ("first", "other"):
        (tmp_path / "x").write_text(text)
        (s3.bucket / "x").upload(tmp_path / "x")
        assert local_copy(s3.bucket / "x").read_text() == text
    with open_binary(s3.bucket / "x", buffer=2) as file:
        assert (file.seek(-3, io.SEEK_END), file.read(), file.read(1)) == (2, b"her", b"")


def test_the_cache_keeps_to_its_size_and_to_what_was_used_last(tmp_path):
    cache, filled = Cache(tmp_path, 10_000), []
    for key in [n for new in range(1, 200) for n in (new, 0)]:
        cache.open(key, lambda file, key=key: filled.append(key) or file.write(bytes(300))).close()
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 10_000
    assert filled.count(0) == 1
    assert len(list(tmp_path.iterdir())) > 25


def test_a_bad_cache_size_is_named(monkeypatch):
    monkeypatch.setenv("WEAKSHOT_CACHE_GIB", "20G")
    with pytest.raises(UsageError, match="WEAKSHOT_CACHE_GIB must be a number"):
        node_cache()


@pytest.mark.parametrize(
    "url",
    [
        "s3://id:hun/ter2@bucket/x",
        "https://me:hunter2@host/x",
        "https://host/x.tar?a=1&sig=hunter2",
    ],
)
def test_credentials_in_a_url_are_refused_and_not_repeated(url):
    with pytest.raises(UsageError, match="holds credentials") as refused:
        locate(url)
    assert "ter2" not in str(refused.value)
