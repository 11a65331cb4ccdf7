"""Kernels and numerical routines that know nothing of any model."""
