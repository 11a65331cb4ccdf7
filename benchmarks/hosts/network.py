"""Hosts that share a bridge and nothing that they can write.

Each has its own network, mount, process, IPC and host name namespaces. The machine's root is its
read-only image, and its /tmp is a disk of its own. It needs util-linux and iproute2, and a delay
needs vde-switch and vde-wirefilter too.
"""

import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

import weakshot

LAPTOP = "10.77.0.1"
"""The bridge's own address, where the calling process is."""
_BRIDGE, _ISOLATED = "switch", "WEAKSHOT_ISOLATED"
_OWN_PROCESSES = ("--pid", "--fork", "--kill-child", "--mount-proc")
_BOOT = """
set -e
disk=$1 name=$2 address=$3
shift 3
for folder; do mkdir -p "$disk${folder#/tmp}"; mount --bind -r "$folder" "$disk${folder#/tmp}"; done
printf '127.0.0.1 localhost\\n%s %s\\n' "$address" "$name" >"$disk/hosts"
mount --bind "$disk/hosts" /etc/hosts
mount --rbind "$disk" /tmp
mount -t tmpfs none /dev/shm
mount -o remount,bind,ro /
hostname "$name"
ip link set lo up
echo up
sleep infinity & wait
"""


def isolating_prefix() -> list[str]:
    """For a command that is to have loopback alone, and to leave no process behind."""
    as_root = ["--map-root-user"] * (os.geteuid() != 0)
    start = f'ip link set lo up && {_ISOLATED}=1 "$@"; exit $?'
    return ["unshare", *as_root, "--net", *_OWN_PROCESSES, "bash", "-c", start, "isolated"]


def isolate() -> None:
    """Start this program again in a network of its own, so that the machine's is never touched."""
    if _ISOLATED not in os.environ:
        os.execvp("unshare", [*isolating_prefix(), sys.executable, *sys.orig_argv[1:]])


def make_bridge() -> None:
    assert _ISOLATED in os.environ, "Call isolate() first."
    _ip(f"link add {_BRIDGE} address 02:00:00:00:00:01 type bridge")
    _ip(f"address add {LAPTOP}/24 dev {_BRIDGE}")
    _ip(f"link set {_BRIDGE} up")


class Host:
    def __init__(self, number: int, folder: Path) -> None:
        """`number` is from 2 to 254. `folder` gets the host's disk."""
        self.name, self.address = f"host{number}", f"10.77.0.{number}"
        self.disk, self._port = folder / self.name, self.name
        self._helpers: list[psutil.Popen] = []
        (self.disk / "home").mkdir(parents=True)
        command = [
            "unshare",
            "--net",
            "--uts",
            "--ipc",
            *_OWN_PROCESSES,
            "bash",
            "-c",
            _BOOT,
            "init",
        ]
        command += [str(self.disk), self.name, self.address, *_software_under_tmp()]
        self._machine = psutil.Popen(command, stdout=subprocess.PIPE, cwd="/")
        if self._machine.stdout.readline() != b"up\n":
            raise RuntimeError(f"{self.name} could not be given its namespaces.")
        (self._init,) = self._machine.children()
        _ip(f"link add {self.name} type veth peer name eth0 netns {self._init.pid}")
        _ip(f"link set {self.name} master {_BRIDGE} up")
        self.run("ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        self.run("ip", "link", "set", "eth0", "up")

    def start(
        self, *command: str, env: Mapping[str, str] | None = None, log: IO[Any] | None = None
    ) -> subprocess.Popen:
        enter = ["nsenter", f"--target={self._init.pid}", "-n", "-m", "-p", "-u", "-i"]
        own = {"HOME": "/tmp/home", "TMPDIR": "/tmp"}
        return subprocess.Popen(
            [*enter, *command], env={**(env or os.environ), **own}, stdout=log, stderr=log
        )

    def run(self, *command: str) -> None:
        if status := self.start(*command).wait():
            raise subprocess.CalledProcessError(status, command)

    def processes(self, text: str) -> list[psutil.Process]:
        """Those of this host whose command line has that text."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                ours = _namespace(process) == _namespace(self._init)
                found += [process] * (ours and text in " ".join(process.cmdline()))
        return found

    def connect(self, connected: bool) -> None:
        """Off the bridge, its packets vanish and nothing tells either side."""
        _ip(f"link set {self._port} {f'master {_BRIDGE}' if connected else 'nomaster'}")

    def isolate(self, isolated: bool) -> None:
        """Two isolated hosts cannot reach each other, though each reaches all others."""
        _ip(f"link set {self._port} type bridge_slave isolated {'on' if isolated else 'off'}")

    def delay(self, round_trip_ms: int) -> None:
        """Route its link through VDE's wirefilter, which works on kernels without netem."""
        near, far, own = (f"{self.name}{end}" for end in ("near", "far", "wire"))
        _ip(f"link add {own} type bridge")
        for tap in (near, far):
            _ip(f"tuntap add {tap} mode tap")
        for link, bridge in ((self.name, own), (near, own), (far, _BRIDGE)):
            _ip(f"link set {link} master {bridge} up")
        _ip(f"link set {own} up")
        hub, self._port = f"{self.disk}.hub", far
        for command in (
            ["vde_switch", "--hub", "--tap", near, "--sock", hub],
            ["wirefilter", "-v", f"{hub}:tap://{far}", "-d", f"{round_trip_ms / 2:g}"],
        ):
            # Each reads commands from its input, and ends with that.
            quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
            self._helpers.append(helper := psutil.Popen(command, **quiet))
            while helper.poll() is None and not Path(hub, "ctl").exists():
                os.sched_yield()

    def power_off(self) -> None:
        """Its peers get no reset, and learn of it only by their time-outs."""
        if self._machine.poll() is None:
            self.connect(False)
            for process in (self._machine, *self._helpers):
                process.kill()
                process.wait()


def _software_under_tmp() -> list[str]:
    """A host's own /tmp would hide a Python or a checkout that is there."""
    checkout = (Path(weakshot.__file__).parent / "core").resolve().parents[0]
    folders = {Path(own).resolve() for own in (sys.prefix, sys.base_prefix, checkout)}
    return [str(own) for own in sorted(folders) if own.is_relative_to("/tmp")]


def _namespace(process: psutil.Process) -> Path:
    return Path(f"/proc/{process.pid}/ns/pid").readlink()


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)
