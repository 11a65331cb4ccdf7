"""From the bytes that a user has to the batches that training reads.

- `sources`: lists the images and labels in folders, zips, tables, tars and .npz files.
- `packing`: checks those images, and writes or indexes them as shards.
- `loader`: turns shards and stored features into batches.
- `images`: normalises, decodes and augments images.
- `storage`: local paths and URLs, with atomic writes, a cache and locks.
- `yfcc`: selects photos from YFCC100M's metadata.
- `samples` and `manifest`: the tables that describe a data set.
- `settings` and `threads`: the user's settings, and thread pools.
"""
