"""Reciprocal nearest-neighbour graphs over the unit features of one class, sparse throughout."""
