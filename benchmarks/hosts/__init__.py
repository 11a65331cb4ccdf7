"""Separate hosts on one Linux machine, for measuring and testing what crosses a network.

`network` makes the hosts and their faults. `cloud` runs MinIO and autoscaled Ray on them.
"""
