"""Features in, a score for each image out: `auto`, SimTrans, relevance and duplicates."""
