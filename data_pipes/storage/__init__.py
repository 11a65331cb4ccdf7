"""Local paths and fsspec URLs behind one interface.

- `locations`: the `Location` type, and functions that take either kind.
- `remote`: the `Path`-like class for URLs, with retries.
- `cache`: each node's disk cache of remote data.
- `files`: atomic writes, versioned JSON and Parquet, and fingerprints.
- `locks`: file locks and leases.
- `store`: finished stages, by fingerprint.
- `weights`: tensors and networks as safetensors.
"""
