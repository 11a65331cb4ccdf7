"""`make gpu-check`: whole jobs, the CUDA tests and the benchmarks on a GPU host."""
