"""`make gpu-check`: whole jobs, the CUDA tests and the benchmarks on a GPU host.

- `main.py`: running each part in its own process, within a deadline.
- `whole_jobs.py`: the same job on the GPU and on the CPU.
- `recorded_tests.py`: a pytest plugin that lets the tests go on after a crash.
"""
