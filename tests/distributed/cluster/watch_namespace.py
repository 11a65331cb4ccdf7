"""Runs a command in this fresh network namespace, and prints as JSON what it did on the network."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import grpc
import psutil


def counters():
    """The kernel counts each attempt to reach an address that has no route, and each DNS query."""
    lines = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    values = {
        f"{names[0]}{name}": int(number)
        for names, numbers in zip(lines[::2], lines[1::2], strict=True)
        for name, number in zip(names[1:], numbers[1:], strict=True)
    }
    with suppress(FileNotFoundError):
        values |= {
            k: int(v) for k, v in map(str.split, Path("/proc/net/snmp6").read_text().splitlines())
        }
    unroutable = values["Ip:OutNoRoutes"] + values.get("Ip6OutNoRoutes", 0)
    return unroutable, values["Udp:OutDatagrams"] + values.get("Udp6OutDatagrams", 0)


def ask(server, port, token):
    """The status of a call to Ray's control service."""
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        call = channel.unary_unary("/ray.rpc.InternalKVGcsService/InternalKVKeys")
        headers = (
            [("authorization", f"Bearer {server.environ()['RAY_AUTH_TOKEN']}")] if token else []
        )
        try:
            call(b"", timeout=30, metadata=headers)
        except grpc.RpcError as error:
            return error.details() if token else error.code().name
    return "OK"


def main():
    with socket.socket() as probe:  # While loopback is down, this shows that the counter counts.
        probe.connect_ex(("127.0.0.1", 9))
    control, _ = counters()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    command = subprocess.Popen(sys.argv[1:], stdout=sys.stderr)
    listening, workers, answers = set(), set(), {}
    while command.poll() is None:
        with suppress(psutil.Error):
            for connection in psutil.net_connections("tcp"):
                if connection.status != psutil.CONN_LISTEN or not connection.pid:
                    continue
                owner = psutil.Process(connection.pid)
                listening.add(connection.laddr.ip)
                if "RayTrainWorker" in " ".join(owner.cmdline()):
                    workers.add(owner.pid)
                if owner.name() == "gcs_server" and workers and not answers:
                    answers = {str(t): ask(owner, connection.laddr.port, t) for t in (False, True)}
        time.sleep(0.5)
    unroutable, datagrams = counters()
    others = [p for p in psutil.process_iter() if p.pid != os.getpid()]
    alive = [
        p for p in psutil.wait_procs(others, timeout=10)[1] if p.status() != psutil.STATUS_ZOMBIE
    ]
    facts = {"status": command.returncode, "control": control, "listening": sorted(listening)}
    facts |= {"unroutable": unroutable - control, "datagrams": datagrams, "answers": answers}
    print(json.dumps(facts | {"workers": len(workers), "left": [p.cmdline() for p in alive]}))


if __name__ == "__main__":
    main()
