"""Throughput and quality, measured beside peers."""
