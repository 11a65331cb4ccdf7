"""What all benchmarks share: timing, results and their tables."""

GROUPS = ("pairs", "graph", "loader", "train", "scaling", "startup")
