"""From shards and stored features to batches: samplers, readers and prefetching."""
