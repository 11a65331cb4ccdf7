"""Selecting photos from YFCC100M's metadata, in pieces that workers read side by side."""
