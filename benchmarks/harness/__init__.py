"""What all benchmarks share: timing, results and their tables."""
