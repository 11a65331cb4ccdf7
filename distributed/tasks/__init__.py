"""The work that is mapped over `Workers`. Each task reads its own data from storage.

- `packing`: writes or indexes shards.
- `embed`: computes a shard's features.
- `duplicates`: finds copies, and edits of held-out images.
- `graphs`: finds each web image's neighbours within its class.
- `auto` and `relevance`: the passes of those two scorers.
- `per_class`: groups classes into tasks of even size.
"""
