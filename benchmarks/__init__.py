"""Throughput and quality, measured beside peers.

- `cli.py`: the table of `weakshot bench` commands.
- `speed/`, `quality/`, `system/`: hot paths, finding wrong labels, and whole commands.
- `gpu_check/`: `make gpu-check`.
- `harness/`, `fixtures/`: timing and tables, and made-up data and servers.
"""
