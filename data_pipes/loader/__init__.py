"""From shards and stored features to batches.

- `streams`: the entry point, which prefetches and decodes batches.
- `samplers`: which rows make up the batch of each step.
- `reader`: fetches the encoded images from shards.
- `features`: writes and reads stored features.
"""
