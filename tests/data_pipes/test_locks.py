import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

from weakshot.data_pipes import locks
from weakshot.data_pipes.locks import locked


def refuse(holder):
    raise TimeoutError(holder)


@pytest.fixture(params=["disk", "bucket"])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2)
    return (tmp_path if request.param == "disk" else request.getfixturevalue("s3").bucket) / "lock"


def test_a_held_lock_names_its_holder_and_a_released_one_is_gone(path):
    with locked(path, refuse), pytest.raises(TimeoutError, match=r"process \d+ on "):
        ExitStack().enter_context(locked(path, refuse))
    assert not path.exists()


def test_holders_take_turns(path):
    inside, most = [], []

    def work():
        with locked(path, lambda holder: None):
            inside.append(1)
            threading.Event().wait(0.05)
            most.append(len(inside))
            inside.pop()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert most == [1] * 4


def test_a_dead_holder_does_not_block(path):
    code = """
import os, sys
from weakshot.data_pipes.locks import locked
from weakshot.data_pipes.storage.locations import locate
with locked(locate(sys.argv[1]), print):
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", code, str(path)]).returncode == -9
    left = path.read_bytes()
    with locked(path, refuse):
        assert path.read_bytes() != left
