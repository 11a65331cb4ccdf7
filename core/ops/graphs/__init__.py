"""Reciprocal nearest-neighbour graphs over the unit features of one class, sparse throughout.

- `search`: exact k-nearest-neighbour lists.
- `approximate`: most of those lists, for a large class.
- `reciprocal`: adds the clean images to those lists, and keeps the mutual edges.
"""
