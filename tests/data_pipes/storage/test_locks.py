import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

from weakshot.data_pipes.storage import locks
from weakshot.data_pipes.storage.locks import LeaseLost, locked


def refuse(holder):
    raise TimeoutError(holder)


@pytest.fixture(scope="module")
def minio_bucket(tmp_path_factory):
    """MinIO words its refusal of a conditional write otherwise than AWS and moto do."""
    pytest.importorskip("ray")
    from weakshot.benchmarks.fixtures.hosts.cloud import BUCKET, minio

    if not shutil.which("minio"):
        pytest.skip("needs minio")
    with minio(tmp_path_factory.mktemp("minio")):
        yield BUCKET


@pytest.fixture
def bucket(minio_bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2)
    return minio_bucket / tmp_path.name


@pytest.fixture(params=["tmp_path", "bucket"])
def path(request):
    return request.getfixturevalue(request.param) / "lock"


def holder_of(path, then):
    """Another process, which holds the lock once this returns."""
    code = f"""
import os, sys
from weakshot.data_pipes.storage.locks import locked
from weakshot.data_pipes.storage.locations import locate
path = locate(sys.argv[1])
with locked(path, print):
    print(flush=True)
    {then}
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen([sys.executable, "-c", code, str(path)], text=True, **pipes)
    process.stdout.readline()
    return process


def test_a_held_lock_names_its_holder_and_a_released_one_is_gone(path):
    with locked(path, refuse), pytest.raises(TimeoutError, match=r"process \d+ on "):
        ExitStack().enter_context(locked(path, refuse))
    assert not path.exists()


@pytest.mark.parametrize("after_a_death", [False, True])
def test_holders_take_turns(path, after_a_death):
    inside, maximum = [], []
    if after_a_death:
        assert holder_of(path, "os.kill(os.getpid(), 9)").wait() == -9
        assert path.exists()

    def work():
        with locked(path, lambda holder: None):
            inside.append(1)
            threading.Event().wait(0.05)
            maximum.append(len(inside))
            inside.pop()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert maximum == [1] * 4


def test_a_holder_that_was_suspended_writes_nothing_more(bucket):
    write = "input(); (path.parent / 'result').write_bytes(b'stale')"
    (sleeper := holder_of(bucket / "lock", write)).send_signal(signal.SIGSTOP)
    with locked(bucket / "lock", refuse):
        (bucket / "result").write_bytes(b"fresh")
        sleeper.send_signal(signal.SIGCONT)
        assert "LeaseLost: Another command took over" in sleeper.communicate("\n")[1]
        assert (bucket / "result").read_bytes() == b"fresh"
        (bucket / "result").unlink()  # The sleeper has left our lease alone.


def test_a_lost_lease_forbids_every_change_under_it_and_none_elsewhere(bucket, tmp_path):
    (tmp_path / "file").touch()
    (bucket / "run" / "old").write_bytes(b"")
    with locked(bucket / "run" / "lock", refuse):
        (bucket / "run" / "lock").unlink()
        with pytest.raises(LeaseLost):
            (bucket / "run" / "deep" / "new").upload(tmp_path / "file")
        with pytest.raises(LeaseLost):
            (bucket / "run" / "old").unlink()
        (bucket / "running").write_bytes(b"")
    assert sorted(bucket.descendants()) == ["run/old", "running"]


def test_a_write_on_a_condition_fails_once_the_object_has_changed(bucket):
    file = bucket / "file"
    assert [file.write_if(None, content) for content in (b"first", b"second")] == [True, False]
    version = file.stat().version
    assert [file.write_if(version, content) for content in (b"third", b"fourth")] == [True, False]
    assert file.read_bytes() == b"third"
