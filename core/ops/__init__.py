"""Kernels and numerical routines that know nothing of any model.

- `pairwise`: the fused kernel for SimNet's logits over all pairs.
- `graphs`: exact nearest neighbours, and reciprocal graphs made from them.
- `kmeans`: Lloyd's algorithm on any device.
- `matmul`: a linear layer that picks the faster CPU library.
- `tiles`: splitting rows into tiles, to bound memory.
- `simd`: vector intrinsics for the Numba kernels.
- `transfer`: asynchronous copies to a GPU.
"""
