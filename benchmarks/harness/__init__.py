"""What all benchmarks share.

- `timing.py`: checking a case, and timing its sides in turns.
- `ceilings.py`, `ceiling_cuda.py`: the most that the hardware could do.
- `measure.py`: describing the machine, and measuring a whole command.
- `detection.py`, `probes.py`: how well wrong labels are found, and the peers that look for them.
- `tables.py`, `publish.py`: printing results, and making the docs' tables from stored ones.
"""

GROUPS = ("job", "embed", "host", "pairs", "graph", "loader", "train", "scaling", "startup")
"""The modules of `speed` that hold cases, in the order in which they run and are shown."""
