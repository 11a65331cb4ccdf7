"""Writing and indexing WebDataset shards."""
