"""Bytes to batches: sources, packing, manifests, samplers, decoders and the feature store."""
