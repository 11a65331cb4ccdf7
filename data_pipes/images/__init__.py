"""One image at a time: checking, normalising, decoding and augmenting."""
