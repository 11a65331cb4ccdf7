"""`weakshot bench`: each hot path beside its fastest peers.

It runs on a minimal GPU host, so anything that such a host lacks is imported where it is used.

- `suite.py`: running groups of cases, and recording their results.
- `job.py`, `embed.py`, `host.py`, `pairs.py`, `graph.py`, `loader.py`, `train.py`, `scaling.py`,
  `startup.py`: one group each, whose `measure` yields its results.
- `peers/`, `classifier.py`: their peers and workloads.
"""
