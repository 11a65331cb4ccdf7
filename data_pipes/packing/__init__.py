"""Writing and indexing WebDataset shards.

- `pack`: plans a pack, writes its shards and publishes its manifest.
- `shard_index`: indexes other tools' shards, so that they are read in place.
- `shard_writer`: the tar and Parquet formats that both of those write.
- `loading`: reads any source's images once, without storing them.
"""
