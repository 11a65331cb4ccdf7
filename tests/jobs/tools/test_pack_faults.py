"""Packing in a process of its own, which is killed, or runs out of disk or memory."""

import os
import resource
import struct
import subprocess
import sys
import time
import zipfile
import zlib

import pytest

from weakshot.data_pipes.manifest import open_pack, read_skipped

SMALL_SHARDS = "from weakshot.data_pipes.packing import pack; pack.SHARD_IMAGES = 20"


def start(prelude, *arguments):
    code = f"import resource\n{prelude}\nfrom weakshot.__main__ import main; main()"
    command = [sys.executable, "-c", code, "pack", *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def same_pack(folder, packed):
    shards = [shard.path.read_bytes() for shard in open_pack(folder).shards]
    return shards == [shard.path.read_bytes() for shard in packed.shards] and not [
        *folder.glob(".*")
    ]


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr("weakshot.data_pipes.packing.pack.SHARD_IMAGES", 20)


def test_packing_resumes_after_a_kill(task, packed, command, tmp_path):
    stall = "from weakshot.data_pipes.packing.shard_writer import ShardRows\n"
    stall += "import time; seen, write = [], ShardRows.write\n"
    stall += (
        "ShardRows.write = lambda *a: (seen.append(write(*a)), len(seen) == 50 and time.sleep(99))"
    )
    with start(f"{SMALL_SHARDS}\n{stall}", task / "web", "--out", tmp_path) as process:
        while not (len([*tmp_path.glob(".parts/*.parquet")]) == 2 and [*tmp_path.glob(".*.tmp")]):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.tar")}
    assert command("pack", task / "web", "--out", tmp_path)[0] == 0
    assert same_pack(tmp_path, packed)
    assert [path.stat().st_mtime_ns for path in written] == [*written.values()] != []


def test_packing_says_when_the_disk_is_full_and_then_resumes(task, packed, command, tmp_path):
    maximum = max(shard.path.stat().st_size for shard in packed.shards) - 1
    limit = f"resource.setrlimit(resource.RLIMIT_FSIZE, ({maximum}, {maximum}))"
    with start(f"{SMALL_SHARDS}\n{limit}", task / "web", "--out", tmp_path) as process:
        message = process.communicate()[1]
    assert (process.returncode, "Traceback" in message) == (1, False)
    assert "File too large" in message
    assert "the same command resumes" in message
    assert command("pack", task / "web", "--out", tmp_path)[0] == 0
    assert same_pack(tmp_path, packed)


@pytest.mark.ray
def test_ray_workers_write_the_same_pack(task, packed, command, tmp_path):
    assert command("pack", task / "web", "--out", tmp_path, "--workers", "2")[0] == 0
    assert same_pack(tmp_path, packed)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_files_past_the_limits_are_refused_under_a_memory_cap(encoded, tmp_path):
    folder = tmp_path / "in/a"
    folder.mkdir(parents=True)
    (folder / "good.jpg").write_bytes(encoded(0))
    header = b"IHDR" + struct.pack(">IIBBBBB", 30_000, 30_000, 8, 2, 0, 0, 0)
    png = encoded(0, "PNG")
    (folder / "wide.png").write_bytes(
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    )
    (folder / "film.jpg").touch()
    os.truncate(folder / "film.jpg", 1 << 33)
    with zipfile.ZipFile(folder / "z.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("zeros.jpg", b"x")
        archive.filelist[0].file_size = 1 << 31
    cap = f"""
import weakshot.jobs.tools.pack, weakshot.jobs.run.plan
used = int(open("/proc/self/statm").read().split()[5]) * {resource.getpagesize()}
resource.setrlimit(resource.RLIMIT_DATA, (used + (400 << 20),) * 2)"""
    with start(cap, folder.parent, "--out", tmp_path / "out") as process:
        assert process.wait() == 0, process.stderr.read()
    assert dict(read_skipped(tmp_path / "out")) == {
        "a/film.jpg": "larger than 512 MiB",
        "a/wide.png": "more than 256 megapixels",
        "a/z.zip/zeros.jpg": "larger than 512 MiB",
    }
